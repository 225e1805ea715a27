"""Whole runs on a toy task."""

import gzip
import math
import statistics

import pytest

from support.marks import slow_except
from support.runs import column, read_rows, toy_settings, train
from verl_like.errors import RunError

GRPO = {"A.actor.use_kl_loss": True, "A.actor.ppo_mini_batch_size": 2, "A.actor.entropy_coeff": 0.01}
PPO = {
    "algorithm.adv_estimator": "gae",
    "algorithm.use_kl_in_reward": True,
    "algorithm.kl_ctrl": {"type": "adaptive", "horizon": 100},
    "A.actor": {"ppo_mini_batch_size": 3, "ppo_epochs": 2, "shuffle": True},
    "critic.optim.lr": 1e-3,
}
ULYSSES = {"A.actor.ulysses_sequence_parallel_size": 2, "critic.ulysses_sequence_parallel_size": 2}
SMALL_PIECES = {"A.actor.ppo_micro_batch_size_per_gpu": 4, "critic.ppo_max_token_len_per_gpu": 30}
VALIDATING = {
    "trainer.val_before_train": True,
    "trainer.test_freq": 1,
    "A.model.enable_gradient_checkpointing": True,
    "A.actor.fsdp_config": {"reshard_after_forward": True, "param_offload": True, "optimizer_offload": True},
    "A.rollout.free_cache_engine": True,
}


@pytest.mark.parametrize("algorithm", [pytest.param(GRPO, marks=pytest.mark.slow), PPO], ids=["grpo", "ppo"])
def test_every_layout_logs_the_same_run(pool, tmp_path, algorithm):
    sizes = {"data.train_batch_size": 5, "A.rollout.n": 3, "trainer.total_training_steps": 3}
    expected, *others = (
        train(pool(ranks), toy_settings(tmp_path, algorithm | sizes | layout))
        for ranks, layout in [(1, {}), (2, SMALL_PIECES), (2, ULYSSES)]
    )
    assert min(column(expected, "actor/grad_norm")) > 0
    for found in others:
        assert column(found, "critic/score/mean") == column(expected, "critic/score/mean")
        for name in ("actor/grad_norm", "critic/grad_norm", "actor/entropy", "actor/reward_kl_penalty_coeff"):
            assert column(found, name) == pytest.approx(column(expected, name), rel=1e-3)
        assert max(column(found, "training/rollout_probs_diff_max")) < 1e-5


@pytest.mark.parametrize("estimator", slow_except(["grpo", "gae"], "gae"))
def test_the_policy_learns_the_toy_task(pool, tmp_path, estimator):
    settings = {
        "algorithm.adv_estimator": estimator,
        "critic.optim.lr": 1e-3,
        "A.rollout.n": 8,
        "A.actor.optim.lr": 3e-3,
    }
    steps = train(pool(1), toy_settings(tmp_path, settings | {"trainer.total_training_steps": 25}))
    scores = column(steps, "critic/score/mean")
    assert scores[0] < 0.25
    assert statistics.mean(scores[-3:]) > 0.7


@pytest.mark.parametrize("engine", slow_except(["native", "vllm"], "native"))
def test_validating_in_mid_run_with_everything_sharded_changes_nothing(pool, tmp_path, engine):
    settings = GRPO | VALIDATING | {"A.rollout.name": engine}
    if engine == "vllm":
        steps = train(pool(2, vllm=1), toy_settings(tmp_path, settings))
    else:
        steps = train(pool(2), toy_settings(tmp_path, settings))
        plain = train(pool(1), toy_settings(tmp_path, GRPO))
        assert column(steps, "actor/grad_norm") == pytest.approx(column(plain, "actor/grad_norm"), rel=1e-3)
    assert len(column(steps, "val-core/toy/acc/mean@1")) == 3
    assert max(column(steps, "training/rollout_probs_diff_max")) < 1e-5


@pytest.mark.parametrize(("ranks", "batch"), [(1, 2), (2, 4), (2, 256)])
def test_validation_counts_every_row_once(pool, tmp_path, ranks, batch):
    reward = "def compute_score(ground_truth): return ground_truth in (0, 3, 6)"
    changes = {
        "trainer.val_only": True,
        "data.val_batch_size": batch,
        "trainer.validation_data_dir": str(tmp_path / "v"),
    }
    assert train(pool(ranks), toy_settings(tmp_path, changes, reward))[0]["val-core/toy/acc/mean@1"] == pytest.approx(
        3 / 7
    )
    assert [row["gts"] for row in read_rows(tmp_path / "v/0.jsonl")] == list(range(7))


def dumped(pool, folder, changes, **reward):
    train(pool, toy_settings(folder, changes | {"trainer.rollout_data_dir": str(folder / "dump")}, **reward))
    return [read_rows(folder / f"dump/{step}.jsonl") for step in (1, 2)]


def test_the_seed_the_step_and_the_sample_decide_the_draws(pool, tmp_path):
    one_prompt = {"data.train_max_samples": 1, "data.train_batch_size": 1, "data.max_response_length": 16}
    changes = one_prompt | {"A.rollout.n": 8, "A.actor.optim.lr": 0}
    first, again, other = (
        [row["output"] for rows in dumped(pool(ranks), tmp_path, changes | {"A.rollout.seed": seed}) for row in rows]
        for ranks, seed in [(2, 1), (1, 1), (2, 2)]
    )
    assert first == again
    assert len(set(first + other)) == 32


def test_each_column_stays_with_its_row(pool, tmp_path):
    reward = (
        "import random, time\n"
        "def compute_score(solution_str, ground_truth, extra_info):\n"
        "    time.sleep(random.random() / 50)\n"
        "    return {'score': ground_truth + len(solution_str) / 100, 'index': extra_info['index']}\n"
    )
    changes = {"reward.num_workers": 3, "algorithm.norm_adv_by_std_in_grpo": False}
    steps = dumped(pool(2), tmp_path, changes, reward=reward)
    assert sorted(row["source_row"] for rows in steps for row in rows[::4]) == list(range(1, 9))
    for rows in steps:
        for number, row in enumerate(rows):
            assert row["gts"] == row["index"] == row["source_row"] - 1
            assert f"{row['gts']}\n" in row["input"]
            assert row["score"] == row["gts"] + len(row["output"]) / 100
            assert (row["group"], row["finish_reason"] in ("stop", "length")) == (number // 4, True)
            siblings = [other["score"] for other in rows if other["group"] == row["group"]]
            assert row["advantage"] == pytest.approx(row["score"] - statistics.mean(siblings), abs=1e-5)


def test_a_step_without_any_score_skips_its_update_and_says_so(pool, tmp_path, messages):
    changes = PPO | {"reward.on_invalid": "skip", "data.shuffle": False}
    reward = "def compute_score(ground_truth): return None if ground_truth < 4 else 1"
    steps = train(pool(2), toy_settings(tmp_path, changes, reward))
    assert column(steps, "reward/invalid_count") == [16, 0]
    assert "actor/grad_norm" not in steps[1]
    assert "actor/grad_norm" in steps[2]
    assert "nothing is updated" in messages.text


def test_equal_rewards_still_step_the_optimizer(pool, tmp_path):
    steps = train(pool(2), toy_settings(tmp_path, {}, "def compute_score(): return 0.35"))
    assert column(steps, "actor/grad_norm") == [0, 0]
    assert column(steps, "training/rollout_probs_diff_valid") == [1, 1]


def test_repeated_non_finite_gradients_stop_the_run(pool, tmp_path, messages):
    changes = {"algorithm.norm_adv_by_std_in_grpo": False, "trainer.max_skipped_updates": 2}
    with pytest.raises(RunError, match="not finite in 2 updates in a row"):
        train(
            pool(2),
            toy_settings(tmp_path, changes, "def compute_score(solution_str): return 1e38 * (len(solution_str) % 3)"),
        )
    assert "the update was skipped" in messages.text


def test_warm_ups_and_the_cosine_take_effect(pool, tmp_path):
    optim = {"lr": 1e-3, "lr_warmup_steps": 2, "warmup_style": "cosine"}
    changes = {"algorithm.adv_estimator": "gae", "trainer.critic_warmup": 2, "A.actor.optim": optim}
    steps = train(pool(1), toy_settings(tmp_path, changes | {"trainer.total_training_steps": 4}))
    assert "actor/lr" not in steps[1]
    assert column(steps, "actor/lr") == pytest.approx([5e-4, 1e-3, 5e-4])
    assert len(column(steps, "critic/vf_loss")) == 4


def test_a_gap_between_engine_and_trainer_raises_the_alarm(pool, tmp_path, messages):
    truncating = {"A.rollout.top_k": 2, "A.rollout.temperature": 0.5, "trainer.total_training_steps": 1}
    metrics = train(pool(1), toy_settings(tmp_path, truncating))[1]
    assert (metrics["training/rollout_log_probs_truncated"], metrics["training/rollout_alarm"]) == (1, 0)
    coarse = {"A.rollout.dtype": "bfloat16", "A.rollout.max_log_prob_gap": 1e-4, "trainer.total_training_steps": 1}
    assert train(pool(1), toy_settings(tmp_path, coarse))[1]["training/rollout_alarm"] == 1
    assert "ALARM" in messages.text


def test_time_is_counted_once_in_its_own_phase_and_a_profile_is_written(pool, tmp_path):
    slow_reward = """
import time
def compute_score(solution_strs):
    time.sleep(0.5)
    return [len(text) for text in solution_strs]
"""
    profiler = {"global_profiler": {"steps": [2], "save_path": str(tmp_path / "profile")}}
    changes = PPO | VALIDATING | profiler | {"trainer.save_freq": 2}
    metrics = train(pool(1), toy_settings(tmp_path, changes, slow_reward))[2]
    for phase in ("update_weights", "gen", "old_log_prob", "ref", "values", "adv", "update_critic", "update_actor"):
        assert metrics[f"timing_s/{phase}"] > 0
    assert metrics["timing_s/save_checkpoint"] > 0
    assert metrics["timing_s/reward"] >= 0.5
    assert metrics["timing_s/testing"] >= 0.5
    assert metrics["timing_s/other"] >= 0  # what the phases leave of the step; an overlap takes from it
    assert all(map(math.isfinite, metrics.values()))
    (trace,) = (tmp_path / "profile").iterdir()
    assert b"aten::mm" in gzip.decompress(trace.read_bytes())


def test_the_trackers_get_the_consoles_values(pool, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    changes = {"trainer.logger": ["console", "file", "tensorboard", "wandb"], "trainer.log_val_generations": 2}
    steps = train(pool(1), toy_settings(tmp_path, changes | {"trainer.test_freq": 2, "trainer.save_freq": 2}))
    expected = pytest.approx(column(steps, "actor/grad_norm"))
    assert [row["data"]["actor/grad_norm"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == expected
    events = EventAccumulator("tensorboard_log/verl_examples/gsm8k").Reload()
    assert [event.value for event in events.Scalars("actor/grad_norm")] == expected
    assert len(events.Tags()["tensors"]) == 2
    train(pool(1), toy_settings(tmp_path, changes | {"trainer.total_training_steps": 3}))
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in logs}) == 1  # the resumed run has the same id
    assert all(b"actor/grad_norm" in path.read_bytes() for path in logs)
