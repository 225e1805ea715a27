"""Each loss and each variant of the loop, in whole runs."""

import importlib.util
from functools import partial

import pytest
import torch

from support.batches import actor_config, assert_equal, plain_update, random_batch, whole
from support.marks import slow_except
from support.models import VOCABULARY, tiny
from support.runs import ROOT, column, read_rows, toy_settings, train
from support.workers import inside, start_actor
from verl_like.algorithms.policy_losses import POLICY_LOSSES, SELECTING, selected_tokens
from verl_like.errors import InputError, RunError
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.planning.plan import Limits
from verl_like.trainer.ppo_job import PpoJob

COVARIANCE = {"kl_cov_ratio": 0.1, "clip_cov_ratio": 0.1, "clip_cov_lb": 0.0, "dro_beta": 0.5}
OWN = str(ROOT / "examples/custom_algorithm.py")
CORRECTION = "algorithm.rollout_correction"
# Top-k makes the engine's log-probs differ from the trainer's, by the same amount on every layout.
TRUNCATED = {"A.rollout.top_k": 150}
VARIANTS = {
    "kl_cov": {"A.actor.policy_loss": COVARIANCE | {"loss_mode": "kl_cov"}},
    "clip_cov": {"A.actor.policy_loss": COVARIANCE | {"loss_mode": "clip_cov"}},
    "remax": {"algorithm.adv_estimator": "remax"},
    "optimal token baseline": {"algorithm.adv_estimator": "optimal_token_baseline"},
    "weights and rejection": TRUNCATED
    | {CORRECTION: {"rollout_is": "sequence", "rollout_rs": "token_k1", "rollout_rs_threshold": 1.33}},
    "bypass": TRUNCATED | {CORRECTION: {"bypass_mode": True}},
    "bypass with reinforce": TRUNCATED
    | {
        CORRECTION: {
            "bypass_mode": True,
            "use_policy_gradient": True,
            "rollout_is": "sequence",
            "rollout_is_batch_normalize": True,
        }
    },
    "policy filtration": {"algorithm.use_pf_ppo": True},
    "own files": {
        "algorithm.adv_estimator": f"{OWN}:above_the_worst",
        "A.actor.policy_loss.loss_mode": f"{OWN}:capped_reinforce",
        "+actor_rollout_ref.actor.weight_cap": 0.5,
    },
}
# Only the rows whose number is a multiple of 3 have differing scores.
SPARSE = """
def compute_score(solution_str, ground_truth):
    return {"score": len(solution_str), "acc": 0 if ground_truth % 3 else sum(solution_str.encode()) % 2}
"""
DAPO = {
    "algorithm.filter_groups": {"enable": True, "metric": "acc"},
    "data": {"train_batch_size": 2, "gen_batch_size": 4, "shuffle": False},
    "A.rollout.n": 12,
}


@pytest.mark.parametrize("mode", slow_except(POLICY_LOSSES, "gspo", "geo_mean", "clip_cov"))
def test_each_loss_has_the_plain_gradient_on_any_layout(pool, mode):
    config, batch = actor_config(policy_loss=COVARIANCE | {"loss_mode": mode}), random_batch()
    batch = batch.with_tokens(rollout_weights=torch.rand(batch.num_tokens))
    if mode in SELECTING:
        present = plain_outputs(plain_model(tiny()), batch, VOCABULARY)["log_probs"].detach()
        batch = batch.with_tokens(selected=selected_tokens(present, batch.tokens, config, torch.Generator()))
        assert batch.tokens["selected"].sum() == int(0.1 * batch.mask.sum())
    expected = plain_update(tiny(), whole(batch, config), config)[2]
    for ranks, limits in ((1, Limits(4096, 1)), (2, Limits(24))):
        actor = start_actor(pool(ranks), tiny(), config, training=limits)
        actor.backward(whole(batch, config))
        assert_equal(actor.gradients()[0], expected)


def test_the_sum_of_squared_probabilities_is_the_plain_one(pool):
    batch = random_batch(prompt_lengths=[4], n=1)
    actor = start_actor(pool(2), tiny(), actor_config(calculate_sum_pi_squared=True), sequence_parallel=2)
    logits = plain_model(tiny())(torch.cat([batch.prompt_ids, batch.response_ids])[None].long()).logits[0, 3:-1]
    expected = logits[:, :VOCABULARY].softmax(-1).square().sum(-1) * batch.mask
    assert_equal(actor.log_probs(batch).tokens["sum_pi_squared"], expected)


@pytest.fixture(scope="module")
def usual_norms(shared_pools, tmp_path_factory):
    with shared_pools(1).borrowed() as ranks:
        return [
            column(
                train(
                    ranks, toy_settings(tmp_path_factory.mktemp("usual"), {"A.actor.ppo_mini_batch_size": 2} | changes)
                ),
                "actor/grad_norm",
            )
            for changes in ({}, TRUNCATED)
        ]


@pytest.mark.parametrize("name", slow_except(VARIANTS, "kl_cov", "weights and rejection", "own files"))
def test_each_variant_takes_effect_and_does_so_on_any_layout(pool, tmp_path, usual_norms, name):
    changes = VARIANTS[name] | {"A.actor.ppo_mini_batch_size": 2}
    one, two = (
        column(train(pool(ranks), toy_settings(tmp_path, changes | layout)), "actor/grad_norm")
        for ranks, layout in [(1, {}), (2, {"A.actor.ppo_micro_batch_size_per_gpu": 3})]
    )
    assert min(one) > 0
    assert two == pytest.approx(one, rel=1e-3)
    assert all(one != pytest.approx(usual, rel=1e-3) for usual in usual_norms)


def test_a_missing_function_of_the_users_is_refused_before_any_model_loads(tmp_path):
    with pytest.raises(InputError, match=r"loss_mode: .* does not define caped_reinforce. It has capped_reinforce"):
        train(None, toy_settings(tmp_path, {"A.actor.policy_loss.loss_mode": f"{OWN}:caped_reinforce"}))


def test_dapo_keeps_the_first_surviving_groups_on_any_layout(pool, tmp_path):
    dumps = []
    for ranks in (1, 2):
        changes = DAPO | {"trainer.rollout_data_dir": str(tmp_path / str(ranks))}
        steps = train(pool(ranks), toy_settings(tmp_path, changes, SPARSE))
        assert column(steps, "train/num_gen_batches") == [1, 2]
        dumps.append(
            [[(row["gts"], row["output"]) for row in read_rows(tmp_path / f"{ranks}/{step}.jsonl")] for step in (1, 2)]
        )
    assert dumps[0] == dumps[1]
    assert [[truth for truth, _ in rows[::12]] for rows in dumps[0]] == [[0, 3], [6, 0]]


def test_dapo_stops_generating_once_enough_groups_are_known(pool, tmp_path):
    def count_requests(rank):
        from verl_like.rollout.native.scheduler import Scheduler

        rank.ended, rank.record = [], Scheduler.record
        Scheduler.record = lambda *arguments: (found := rank.record(*arguments), rank.ended.extend(found))[0]

    def restore(rank):
        from verl_like.rollout.native.scheduler import Scheduler

        Scheduler.record = rank.record
        return len(rank.ended)

    slow = {"A.rollout": {"n": 4, "max_num_seqs": 4, "ignore_eos": True}, "data.max_response_length": 400}
    sizes = {"data": {"train_batch_size": 1, "gen_batch_size": 8}, "trainer.total_training_steps": 1}
    ranks = pool(1)
    inside(ranks, count_requests)
    try:
        train(ranks, toy_settings(tmp_path, {"algorithm.filter_groups.enable": True} | slow | sizes))
    finally:
        (ended,) = inside(ranks, restore)
    assert 4 <= ended < 32


def test_dapo_ends_with_its_epochs_and_saves_then(pool, tmp_path):
    changes = DAPO | {"trainer": {"total_training_steps": None, "total_epochs": 2, "save_freq": 100}}
    assert list(train(pool(1), toy_settings(tmp_path, changes, SPARSE))) == [1, 2, 3]
    assert (tmp_path / "run/global_step_3").exists()


@pytest.mark.parametrize(("limit", "rounds"), [(3, 3), (0, 20)])
def test_dapo_gives_up_when_no_group_differs(pool, tmp_path, limit, rounds):
    changes = {"algorithm.filter_groups": {"enable": True, "max_num_gen_batches": limit}, "data.max_response_length": 1}
    with pytest.raises(RunError, match=rf"after {rounds} round\(s\), 0 of 4 groups differ in reward"):
        train(pool(1), toy_settings(tmp_path, changes, "def compute_score(): return 1"))


def test_the_overlong_penalty_grows_over_the_buffer(pool, tmp_path):
    penalty = {"reward_model.overlong_buffer": {"enable": True, "len": 200, "penalty_factor": 2, "log": True}}
    sizes = {"data.max_response_length": 240, "trainer": {"total_training_steps": 1, "rollout_data_dir": str(tmp_path)}}
    train(pool(1), toy_settings(tmp_path, penalty | sizes, "def compute_score(): return 1"))
    rows = read_rows(tmp_path / "1.jsonl")
    for row in rows:
        assert row["score"] == pytest.approx(1 - max(0, row["extra_info"]["response_length"] - 40) / 100)
    assert {(row["overlong"], row["acc"]) for row in rows} == {(True, 1), (False, 1)}


def test_the_slowest_responses_can_be_aborted_and_are_not_trained(pool, tmp_path):
    steps = train(
        pool(2), toy_settings(tmp_path, {"A.rollout.over_sample_rate": 0.25, "trainer.rollout_data_dir": str(tmp_path)})
    )
    assert column(steps, "response/aborted_ratio") == [0.25, 0.25]
    aborted = [row for row in read_rows(tmp_path / "2.jsonl") if row["finish_reason"] == "abort"]
    assert [(row["score"], row["advantage"]) for row in aborted] == [(None, 0)] * 4


@pytest.mark.slow
def test_the_example_algorithm_learns(pool, tmp_path):
    spec = importlib.util.spec_from_file_location("best_of_n", ROOT / "examples/best_of_n.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    changes = example.SETTINGS | {"A.rollout.n": 8, "A.actor.optim.lr": 3e-3, "trainer.total_training_steps": 15}
    steps = train(pool(1), toy_settings(tmp_path, changes), job=partial(PpoJob, trainer_class=example.BestOfN))
    assert steps[15]["critic/score/mean"] > 2 * steps[1]["critic/score/mean"]
    assert len((ROOT / "examples/best_of_n.py").read_text().splitlines()) < 80
