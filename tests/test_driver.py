"""The driver's share of a step: deferred columns and slices, against whole tensors and plain formulas."""

import pickle
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.batches import random_batch
from support.local_steps import GROUPS, local_step, log_probs_of, random_samples
from support.runs import ROOT, Command
from verl_like import batch as batch_module
from verl_like.algorithms.advantages import ESTIMATORS, estimate
from verl_like.algorithms.estimator_kinds import Estimate
from verl_like.algorithms.mini_batches import without_zero_advantages
from verl_like.algorithms.moments import Moments
from verl_like.algorithms.returns import token_rewards
from verl_like.batch import Batch
from verl_like.config.algorithm import AlgorithmConfig
from verl_like.deferred import Computed, PerResponse, Rows
from verl_like.rollout.messages import VersionSpan
from verl_like.sampling.batches import batch_of, deferred_batch_of, fresh_tokens
from verl_like.trainer import experience, passes

EXAMPLE = ROOT / "examples/custom_algorithm.py"
CORRECTION = "algorithm.rollout_correction."
TOKEN_WEIGHTS = {CORRECTION + "rollout_is": "token"}
REJECTION = {CORRECTION + "rollout_rs": "token_k1,seq_mean_k3", CORRECTION + "rollout_rs_threshold": "1.5,0.06"}
BYPASS = {CORRECTION + "bypass_mode": True}
GAE = {"algorithm.adv_estimator": "gae", "algorithm.gamma": 0.9, "algorithm.lam": 0.8}
BUILT_IN = {name: {"algorithm.adv_estimator": name} for name in ESTIMATORS} | {
    "gdpo": {"algorithm.adv_estimator": "gdpo", "algorithm.gdpo_reward_keys": ["style"]},
    "KL in the reward": GAE | {"algorithm.use_kl_in_reward": True},
    "KL in the loss": {"A.actor.use_kl_loss": True, "A.actor.ppo_epochs": 2, "A.actor.shuffle": True},
    "token weights": TOKEN_WEIGHTS | {CORRECTION + "rollout_is_batch_normalize": True},
    "response weights": {CORRECTION + "rollout_is": "sequence", CORRECTION + "rollout_is_batch_normalize": True},
    "bounded weights": {CORRECTION + "rollout_is": "geometric", CORRECTION + "rollout_is_threshold": "0.9_1.1"},
    "rejection": REJECTION | {CORRECTION + "rollout_token_veto_threshold": 0.55},
    "rejection with a critic": GAE | TOKEN_WEIGHTS | REJECTION,
    "bypass": BYPASS,
    "bypass with weights": BYPASS | TOKEN_WEIGHTS | REJECTION | {CORRECTION + "loss_type": "reinforce"},
    "policy filtration": GAE | {"algorithm.use_pf_ppo": True},
    "a mean for each response": {"A.actor.policy_loss.loss_mode": "sapo"},
    "selected tokens": {"A.actor.policy_loss.loss_mode": "kl_cov"},
}
USERS = {
    "a user's estimator": {"algorithm.adv_estimator": f"{EXAMPLE}:above_the_worst"},
    "a user's loss": GAE | {"A.actor.policy_loss.loss_mode": f"{EXAMPLE}:capped_reinforce"},
}


def columns_of(batch):
    """Untrained tokens may hold anything."""
    assert not batch.deferred
    trained = {name: column[batch.mask] for name, column in batch.tokens.items()}
    return trained | dict(batch.samples.items()) | {"mask": batch.mask, "prompt_ids": batch.prompt_ids}


@pytest.mark.parametrize("episodes", [False, True])
@pytest.mark.parametrize("case", BUILT_IN | USERS)
def test_a_step_in_slices_sends_and_reports_what_a_step_on_whole_tensors_does(case, episodes, monkeypatch):
    samples = random_samples(0, episodes)
    changes = (BUILT_IN | USERS)[case]
    with monkeypatch.context() as patch:
        patch.setattr(experience, "deferred_batch_of", batch_of)
        expected_metrics, expected = local_step(samples, changes)
    monkeypatch.setattr(batch_module, "SLICE_TOKENS", 40)
    monkeypatch.setattr(passes, "CALL_TOKENS", 10)
    metrics, sent = local_step(samples, changes)

    assert sum(map(len, sent)) >= GROUPS - 1  # the group whose scores tie may be skipped
    for part, expected_part in zip(sent, expected, strict=True):
        torch.testing.assert_close(columns_of(part), columns_of(expected_part), atol=0, rtol=0, equal_nan=True)
    assert metrics == pytest.approx(expected_metrics, rel=1e-9, abs=1e-9)
    has_weights = any("rollout_weights" in part for part in sent)
    assert ("rollout_corr/rollout_is_eff_sample_size" in metrics) == has_weights


@pytest.mark.parametrize("case", BUILT_IN)
def test_no_built_in_step_joins_a_column_of_its_whole_batch(case, monkeypatch):
    groups_joined = []
    for kind in (Rows, PerResponse, Computed):

        def recording(column, batch, tensor=kind.tensor):
            groups_joined.append(batch.num_groups)
            return tensor(column, batch)

        monkeypatch.setattr(kind, "tensor", recording)
    monkeypatch.setattr(batch_module, "SLICE_TOKENS", 1)
    local_step(random_samples(0), BUILT_IN[case])
    assert 0 < max(groups_joined) < GROUPS


@pytest.mark.parametrize("all_tie", [False, True])
@pytest.mark.parametrize("name", ["gae", "reinforce_plus_plus", "grpo"])
def test_what_is_known_of_advantages_without_keeping_them_is_what_their_tokens_say(name, all_tie):
    batch = deferred_batch_of(random_samples(4, episodes=True))
    scores = torch.ones_like(batch.scores) if all_tie else batch.scores
    values = batch.rows_of(torch.linspace(-1, 1, batch.num_tokens))
    batch = batch.with_tokens(rewards=PerResponse(scores, token_rewards), values=values)
    found = estimate(batch, AlgorithmConfig(adv_estimator=name))
    expected = Estimate.of(found.batch.joined())
    for column in ("advantages", "returns", "values", "value_errors"):
        assert summary(getattr(found, column)) == pytest.approx(summary(getattr(expected, column)), abs=1e-6)

    trained = found.batch.select(batch.policy_lengths > 0)
    with_gradient = without_zero_advantages(trained).ids.tolist()
    assert with_gradient == without_zero_advantages(trained.keep(["advantages"]).joined()).ids.tolist()
    assert bool(with_gradient) == (name == "gae" or not all_tie)
    assert pickle.loads(pickle.dumps(trained.select([]))).advantages.tolist() == []  # for a rank without work


def summary(moments):
    return [moments.count, moments.mean, moments.min, moments.max, moments.variance()]


@pytest.mark.parametrize("episodes", [False, True])
def test_a_batch_has_each_samples_tokens(episodes):
    samples = random_samples(1, episodes)
    batch = batch_of(samples, ["style"])
    assert not batch.deferred
    for index, sample in enumerate(samples):
        one = batch.select([index])
        completion = sample.completion
        sampled = getattr(completion, "mask", np.ones(len(completion.token_ids), bool)) & (index != 2)
        assert [*one.prompt_ids, *one.response_ids] == [*sample.prompt_ids, *completion.token_ids]
        assert one.response_ids[one.mask].tolist() == completion.token_ids[sampled].tolist()
        if completion.log_probs is not None:
            assert one.rollout_log_probs[one.mask].tolist() == completion.log_probs[sampled].tolist()


def test_a_mini_batch_refers_to_the_samples_tokens_and_sends_one_number_for_a_response():
    samples = random_samples(0)
    batch = deferred_batch_of(samples).keep(()).select([4, 5])
    assert batch.rows("response_ids").arrays[0] is samples[4].completion.token_ids

    long = Batch.deferred_from_lists([[1]], [0, 0], [np.ones(10_000, np.int32)] * 2)
    with_column = long.with_tokens(advantages=PerResponse(torch.tensor([1.0, 2.0]), Batch.spread))
    assert len(pickle.dumps(with_column)) < len(pickle.dumps(long)) + 1000
    assert pickle.loads(pickle.dumps(with_column)).tokens["advantages"].tolist() == [1] * 10_000 + [2] * 10_000


@pytest.mark.parametrize("chosen", [[], [3], [0, 0, 4, 5, 14], list(range(15))])
def test_selecting_equals_indexing_each_token(chosen):
    batch = random_batch()
    places = batch.token_indices(torch.tensor(chosen, dtype=torch.int64))
    expected = {name: column[places] for name, column in batch.tokens.items()}
    deferred = replace(batch.without(*expected), deferred={name: batch.rows(name) for name in expected})
    for selected in (batch.select(chosen), deferred.select(chosen).joined()):
        torch.testing.assert_close(dict(selected.tokens.items()), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("min_tokens", "min_groups", "ids"),
    [(1, 1, [[0, 1], [2], [3, 4], [5]]), (5, 1, [[0, 1, 2], [3, 4, 5]]), (1, 3, [[0, 1, 2, 3, 4], [5]])],
)
def test_parts_are_whole_groups_that_reach_both_minima(min_tokens, min_groups, ids):
    batch = Batch.from_lists([[1]] * 4, [0, 0, 1, 2, 2, 3], [[7, 7]] * 6)
    assert [part.ids.tolist() for part in batch.parts(min_tokens, min_groups)] == ids


@pytest.mark.parametrize("sizes", [[50], [1, 0, 1], [7, 1, 0, 300, 20]])
def test_moments_of_slices_are_those_of_the_whole(sizes):
    torch.manual_seed(0)
    numbers = 1e6 + torch.randn(sum(sizes), dtype=torch.float64)
    moments = Moments(numbers.split(sizes))
    found = [moments.count, moments.mean, moments.min, moments.max, moments.variance(), moments.variance(0)]
    expected = [len(numbers), numbers.mean(), numbers.min(), numbers.max(), numbers.var(), numbers.var(correction=0)]
    assert found == pytest.approx([float(number) for number in expected], rel=1e-9 if len(sizes) > 1 else 1e-15)


def test_the_comparison_with_the_engine_and_the_effective_sample_size_follow_their_formulas(monkeypatch):
    monkeypatch.setattr(batch_module, "SLICE_TOKENS", 40)
    samples = random_samples(2, episodes=True)
    metrics, _ = local_step(samples, TOKEN_WEIGHTS)

    batch = batch_of(samples)
    engine = batch.rollout_log_probs[batch.mask].double()
    trainer = torch.from_numpy(log_probs_of(batch.response_ids[batch.mask].numpy())).double()
    ratios = (trainer - engine).exp()
    weights = ratios.clamp(max=2)
    differences = (engine.exp() - trainer.exp()).abs()
    expected = {
        "actor/entropy": -trainer.mean(),
        "training/rollout_probs_diff_max": differences.max(),
        "training/rollout_probs_diff_mean": differences.mean(),
        "training/rollout_probs_diff_std": differences.std(correction=0),
        "training/rollout_log_probs_diff_mean": (engine - trainer).abs().mean(),
        "rollout_corr/kl": (engine - trainer).mean(),
        "rollout_corr/k3_kl": (ratios - ratios.log() - 1).mean(),
        "rollout_corr/chi2_token": ratios.square().mean() - 1,
        "rollout_corr/training_ppl": (-trainer.mean()).exp(),
        "rollout_corr/rollout_ppl": (-engine.mean()).exp(),
        "rollout_corr/rollout_is_std": weights.std(correction=0),
        "rollout_corr/rollout_is_eff_sample_size": weights.sum() ** 2 / weights.square().sum() / len(weights),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx({k: float(v) for k, v in expected.items()})


def with_old_start(sample, version, share=0.5):
    """Weights of `version` drew the start of the response, and gave it log-probs that are lower by 3."""
    completion = sample.completion
    if completion.log_probs is None:
        return sample
    sampled = np.flatnonzero(~np.isnan(completion.log_probs))
    old = sampled[: int(share * len(sampled))]
    log_probs = completion.log_probs.copy()
    log_probs[old] -= 3
    versions = (VersionSpan(version, len(old)), VersionSpan(4, len(sampled) - len(old)))
    return replace(sample, completion=replace(completion, log_probs=log_probs), versions=versions)


@pytest.mark.parametrize("episodes", [False, True])
def test_tokens_of_older_weights_raise_no_alarm_and_count_as_off_policy(episodes, messages):
    exact = random_samples(3, episodes, noise=0)
    stale, _ = local_step([with_old_start(sample, 3) for sample in exact], TOKEN_WEIGHTS, steps_done=4)
    assert stale["training/rollout_probs_diff_valid"] == 1
    assert stale["training/rollout_probs_diff_max"] == stale["training/rollout_log_probs_diff_mean"] == 0
    assert stale["rollout_corr/kl"] < -1
    assert stale["rollout_corr/rollout_is_eff_sample_size"] < 0.95

    all_stale, _ = local_step([with_old_start(sample, 3, share=1) for sample in exact], TOKEN_WEIGHTS, steps_done=4)
    assert all_stale["training/rollout_probs_diff_valid"] == 0
    assert all_stale["rollout_corr/kl"] == pytest.approx(-3)
    assert "ALARM" not in messages.text

    wrong, _ = local_step([with_old_start(sample, 4) for sample in exact], TOKEN_WEIGHTS, steps_done=4)
    assert wrong["training/rollout_alarm"] == 1
    assert wrong["rollout_corr/kl"] == stale["rollout_corr/kl"]
    assert "ALARM" in messages.text


def test_no_token_is_fresh_where_the_versions_do_not_fit_the_mask():
    sample = replace(random_samples(0)[0], versions=(VersionSpan(3, 100), VersionSpan(4, 100)))
    assert not fresh_tokens([sample], batch_of([sample]), 4).arrays[0].any()


def test_a_repetition_penalty_excuses_only_repeated_tokens():
    def lowered(sample, repeated):
        ids = sample.completion.token_ids.tolist()
        is_repeat = np.array([token in [*sample.prompt.ids, *ids[:place]] for place, token in enumerate(ids)], bool)
        log_probs = log_probs_of(ids) - 50 * (is_repeat == repeated)
        return replace(sample, completion=replace(sample.completion, log_probs=log_probs))

    def alarm(repeated, penalty):
        samples = [lowered(sample, repeated) for sample in random_samples(0)]
        return local_step(samples, {"A.rollout.repetition_penalty": penalty})[0]["training/rollout_alarm"]

    assert not alarm(repeated=True, penalty=1.2)
    assert alarm(repeated=True, penalty=1.0)
    assert alarm(repeated=False, penalty=1.2)


def benchmark_output(folder, *arguments):
    command = [sys.executable, ROOT / "scripts/benchmark_driver.py", *arguments, "--steps", "1"]
    with Command(folder, command, {"PYTHONPATH": str(ROOT), "RAY_ADDRESS": "local"}) as benchmark:
        assert benchmark.status() == 0, benchmark.output
    return benchmark.output


def test_the_benchmarks_stubs_fit_the_workers(tmp_path):
    output = benchmark_output(tmp_path, "ppo-corrected", "--responses", "32", "--tokens", "8", "--ranks", "1")
    assert "| ppo-corrected | 32 | 8 |" in output


@pytest.mark.slow
def test_a_large_step_stays_within_the_drivers_memory(tmp_path):
    output = benchmark_output(tmp_path, "grpo")
    imports = float(re.search(r"take ([\d.]+) GB", output)[1])
    peak = float(re.search(r"^\| grpo \| 8192 \| 4000 \| [\d.]+ \| ([\d.]+) ", output, re.MULTILINE)[1])
    assert peak - imports < 0.8  # the imports depend on the build of torch
