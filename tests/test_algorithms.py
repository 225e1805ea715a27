"""Advantages, losses and schedules against worked examples and plain loops."""

import pytest
import torch

from support.batches import actor_config, assert_equal, random_batch, whole
from verl_like.algorithms.advantages import token_rewards, with_advantages
from verl_like.algorithms.aggregation import response_weights
from verl_like.algorithms.kl import kl_estimate, next_kl_coefficient
from verl_like.algorithms.losses import actor_loss
from verl_like.algorithms.mini_batches import mini_batches
from verl_like.algorithms.schedule import learning_rate
from verl_like.batch import Batch
from verl_like.config.algorithm import AlgorithmConfig, KlControlConfig
from verl_like.config.roles import OptimConfig


def one_group(scores, lengths=None):
    batch = Batch.from_lists([[1]], [0] * len(scores), [[5] * length for length in lengths or [1] * len(scores)])
    return batch.with_samples(scores=torch.tensor(scores, dtype=torch.float64))


def estimated(batch, estimator="grpo", **settings):
    return with_advantages(
        batch.with_tokens(rewards=token_rewards(batch)), AlgorithmConfig(adv_estimator=estimator, **settings)
    )


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token-mean", 1.75),
        ("seq-mean-token-mean", 2.5),
        ("seq-mean-token-sum", 3.5),
        ("token-sum", 7),
        ("seq-mean-token-sum-norm", 0.7),
    ],
)
def test_aggregation(mode, expected):
    batch = one_group([0, 0, 0], [1, 0, 3])
    weights = batch.spread(response_weights(batch, mode, scale=5))
    assert float(weights @ torch.tensor([4.0, 1, 1, 1])) == pytest.approx(expected)


def test_rounding_residue_is_no_advantage():
    assert estimated(one_group([0.35] * 8)).advantages.tolist() == [0] * 8
    assert estimated(one_group([0.35] * 7 + [0])).advantages.abs().max() < 3
    assert estimated(one_group([1, 0, 0, 0])).advantages.tolist() == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert estimated(one_group([1, 1.00001])).advantages.tolist() == pytest.approx([-0.62, 0.62], abs=0.005)


def test_an_empty_response_moves_no_baseline_and_rewards_no_neighbour():
    found, expected = estimated(one_group([1, 10, 0], [3, 0, 2])), estimated(one_group([1, 0], [3, 2]))
    assert found.rewards.tolist() == [0, 0, 1, 0, 0]
    assert torch.equal(found.advantages, expected.advantages)


@pytest.mark.parametrize("estimator", ["grpo", "gae"])
def test_a_batch_of_empty_responses_gives_no_update(estimator):
    batch = estimated(one_group([1, 0], [0, 0]).with_tokens(values=torch.empty(0)), estimator)
    assert list(mini_batches(batch, actor_config(), (0,))) == []


@pytest.mark.parametrize("seed", range(5))
def test_gae_equals_the_backward_loop(seed):
    batch = random_batch(seed, longest=40)
    batch = batch.with_tokens(values=torch.randn(batch.num_tokens), rewards=torch.randn(batch.num_tokens) * batch.mask)
    expected = torch.zeros(batch.num_tokens)
    for tokens in batch.split(torch.arange(batch.num_tokens)):
        advantage = following = 0
        for token in reversed(tokens[batch.mask[tokens]]):
            advantage = batch.rewards[token] + 0.9 * following - batch.values[token] + 0.9 * 0.8 * advantage
            expected[token], following = advantage, batch.values[token]
    found, trained = with_advantages(batch, AlgorithmConfig(gamma=0.9, lam=0.8)), expected[batch.mask]
    assert_equal(found.returns, (expected + batch.values) * batch.mask)
    assert_equal(found.advantages, (expected - trained.mean()) / trained.std() * batch.mask)


@pytest.mark.parametrize(
    ("advantage", "ratio", "loss", "moves"),
    [
        (1, 1.1, -1.1, True),
        (1, 1.5, -1.28, False),
        (1, 0.5, -0.5, True),
        (-1, 0.5, 0.8, False),
        (-1, 2, 2, True),
        (-1, 4, 3, False),
    ],
)
def test_the_ratio_is_clipped_on_both_sides_and_capped(advantage, ratio, loss, moves):
    config, log_probs = actor_config(clip_ratio_high=0.28), torch.tensor([float(ratio)]).log().requires_grad_()
    batch = one_group([0]).with_tokens(advantages=torch.tensor([float(advantage)]), old_log_probs=torch.zeros(1))
    found, _ = actor_loss({"log_probs": log_probs}, whole(batch, config).tokens, config)
    found.backward()
    assert (found.item(), log_probs.grad.item()) == pytest.approx((loss, loss * moves))


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_log_ratios_give_finite_gradients(sign):
    config, log_probs = actor_config(use_kl_loss=True), torch.zeros(3, requires_grad=True)
    far = torch.tensor([100.0, 100.0, 0.0]) * sign
    columns = {"mask": torch.tensor([True, False, True]), "advantages": -torch.ones(3)}
    batch = whole(one_group([0], [3]).with_tokens(**columns, old_log_probs=far, ref_log_probs=far), config)
    actor_loss({"log_probs": log_probs}, batch.tokens, config)[0].backward()
    assert log_probs.grad.isfinite().all()
    assert log_probs.grad[1] == 0 != log_probs.grad[2]


def test_a_plus_keeps_the_value_and_takes_the_gradient_of_k2():
    log_probs, reference = torch.tensor([-1.0, -2.5], requires_grad=True), torch.tensor([-2.0, -2.0])
    found = kl_estimate(log_probs, reference, "k3+")
    found.sum().backward()
    assert torch.equal(found, kl_estimate(log_probs, reference, "k3"))
    assert log_probs.grad.tolist() == [1, -0.5]


def test_the_adaptive_coefficient_moves_towards_the_target():
    adaptive = KlControlConfig(type="adaptive", target_kl=0.1, horizon=100)
    assert [next_kl_coefficient(1, kl, 10, adaptive) for kl in (0, 0.11, 5)] == pytest.approx([0.98, 1.01, 1.02])
    assert next_kl_coefficient(1, 5, 10, KlControlConfig()) == 1


def test_schedules():
    def rates(**settings):
        return [learning_rate(OptimConfig(lr=1, **settings), step, 6) for step in range(1, 7)]

    assert rates(lr_warmup_steps_ratio=0.4) == [0, 0.5, 1, 1, 1, 1]
    assert rates(lr_warmup_steps=2, zero_indexed_step=False) == [0.5, 1, 1, 1, 1, 1]
    assert rates(lr_warmup_steps=2, lr_scheduler_type="cosine", min_lr_ratio=0.2)[2:5] == pytest.approx(
        [1, 0.8828, 0.6], abs=1e-4
    )


@pytest.mark.parametrize("shuffle", [False, True])
def test_mini_batches_are_whole_groups_and_cover_each_epoch(shuffle):
    batch = random_batch()
    found = list(mini_batches(batch, actor_config(ppo_mini_batch_size=2, ppo_epochs=2, shuffle=shuffle), (0,)))
    assert [(mini.num_groups, len(mini)) for mini in found] == [(2, 6), (2, 6), (1, 3)] * 2
    epochs = [torch.cat([mini.ids for mini in epoch]).tolist() for epoch in (found[:3], found[3:])]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(15))
    assert (epochs[0] != epochs[1]) == shuffle
