"""Advantage estimators. Each turns a batch with token `rewards` into advantages and returns.

The table at the end gives each its kind, which says how it is run and whether its advantages are then whitened.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from verl_like.algorithms.episodes import EPISODES, by_episode, with_columns_of
from verl_like.algorithms.estimator_kinds import (
    AlongEachResponse,
    Estimate,
    Estimator,
    OfWholeResponses,
    UsersEstimator,
    WithinEachGroup,
)
from verl_like.algorithms.returns import GroupStatistics, discounted_sums, on_trained_tokens, token_rewards, whiten
from verl_like.batch import Batch
from verl_like.config.algorithm import AlgorithmConfig
from verl_like.deferred import Rows
from verl_like.errors import RunError
from verl_like.user_code import load_named

# Users' estimators import `GroupStatistics`, `discounted_sums` and `whiten` from here.
__all__ = [
    "GroupStatistics",
    "discounted_sums",
    "estimate",
    "estimator_of",
    "token_rewards",
    "whiten",
    "with_advantages",
]

# Estimators that give one advantage for each response, [N].


def grpo(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Group-relative advantages (Shao et al., 2024)."""
    group = GroupStatistics(batch)
    return group.scaled(group.above_mean, config)


def grpo_passk(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Only a group's one best response has an advantage: its lead (Tang et al., 2025)."""
    group = GroupStatistics(batch)
    is_best = group.reward == group.max(group.reward)
    second_best = group.max(torch.where(is_best, -torch.inf, group.reward))
    is_only_best = is_best & (group.sum(is_best.double()) == 1) & (group.size > 1)
    return group.scaled(torch.where(is_only_best, group.reward - second_best, 0), config)


def rloo(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Against the mean of the others in the group (Ahmadian et al., 2024)."""
    group = GroupStatistics(batch)
    return group.above_mean * group.size / (group.size - 1).clamp(min=1)


def rloo_vectorized(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """The same, except that a group of one has no advantage."""
    return torch.where(GroupStatistics(batch).alone, 0, rloo(batch, config))


def reinforce_plus_plus_baseline(batch: Batch, config: AlgorithmConfig) -> Tensor:
    return GroupStatistics(batch).above_mean


def opo(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Against the length-weighted mean (Hao et al., 2025)."""
    group = GroupStatistics(batch)
    lengths = batch.policy_lengths.double()
    offset = group.sum(lengths * group.centred) / group.sum(lengths).clamp(min=1)
    return group.above_mean - offset


def gpg(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Scaled up for the responses without reward (Chu et al., 2025)."""
    group = GroupStatistics(batch)
    rewarded = group.counted & (group.reward != 0)
    return group.above_mean * group.counted.sum() / rewarded.sum().clamp(min=1)


def gdpo(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """GRPO on each of several rewards, summed."""
    total = torch.zeros(len(batch), dtype=torch.float64)
    missing = torch.full_like(total, torch.nan)
    for index, key in enumerate(config.gdpo_reward_keys):
        group = GroupStatistics(batch, batch.samples.get(f"reward/{key}", missing))
        if group.reward[group.counted].isnan().any():
            raise RunError(f"algorithm.gdpo_reward_keys has {key!r}, which the reward function did not always return.")
        weight = config.gdpo_reward_weights[index] if config.gdpo_reward_weights else 1.0
        total += weight * torch.where(group.counted, group.scaled(group.above_mean, config), 0)
    return total


# Estimators that give advantages and returns for each token, [T]. None of them looks beyond a group.


def gae(batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al., 2015), before whitening."""
    values = batch.trained(batch.values).double()
    next_values = values.roll(-1)
    last_steps = batch.policy_lengths.cumsum(0)[batch.policy_lengths > 0] - 1
    next_values[last_steps] = 0
    residuals = batch.trained(batch.rewards) + (config.gamma * next_values - values)
    advantages = discounted_sums(batch, on_trained_tokens(batch, residuals), config.gamma * config.lam)
    return advantages, batch.masked(advantages + batch.values)


def reinforce_plus_plus(batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """The reward-to-go (Hu, 2025), before whitening."""
    returns = discounted_sums(batch, batch.rewards, config.gamma)
    return returns, returns


def remax(batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Against the score of a greedy response (Li et al., 2023)."""
    returns = discounted_sums(batch, batch.rewards, 1.0)
    return returns - batch.spread(batch.samples["greedy_scores"].float()), returns


def optimal_token_baseline(
    batch: Batch, config: AlgorithmConfig, by_policy_token: bool = False
) -> tuple[Tensor, Tensor]:
    """At each position, the group's returns weighted by how much gradient each response has gathered so far."""
    energy = 1 - 2 * batch.old_log_probs.double().exp() + batch.tokens["sum_pi_squared"]
    if "rollout_weights" in batch:
        energy = energy * batch.tokens["rollout_weights"].square()
    weights = _running_sums(batch, energy)[batch.mask]
    returns = discounted_sums(batch, batch.rewards, 1.0)

    if by_policy_token:
        positions = _running_sums(batch, batch.mask.double()).long()
    else:
        positions = torch.arange(batch.num_tokens) - batch.offsets[batch.sample_of_token]
    # Tokens of one group at one position share a baseline.
    keys = (batch.groups[batch.sample_of_token] * (batch.num_tokens + 1) + positions)[batch.mask]
    _, baseline_of_token, sharing = keys.unique(return_inverse=True, return_counts=True)
    weighted_returns = baseline_of_token.bincount(returns[batch.mask] * weights)
    baselines = weighted_returns / (baseline_of_token.bincount(weights) + 1e-8)

    advantages = returns.clone()
    advantages[batch.mask] -= torch.where(sharing > 1, baselines, 0)[baseline_of_token]
    return advantages, returns


def _running_sums(batch: Batch, per_token: Tensor) -> Tensor:
    """[T]: the sum from the response's start up to and including each trained token."""
    return batch.spread(batch.sum_per_sample(per_token)) - discounted_sums(batch, per_token, 1.0) + per_token


_BASELINE_COLUMNS = ("rewards", "old_log_probs", "sum_pi_squared", "rollout_weights")
ESTIMATORS: dict[str, Estimator] = {
    "gae": AlongEachResponse(gae, ("rewards", "values")),
    "grpo": OfWholeResponses(grpo),
    "grpo_vectorized": OfWholeResponses(grpo),
    "grpo_passk": OfWholeResponses(grpo_passk),
    "rloo": OfWholeResponses(rloo),
    "rloo_vectorized": OfWholeResponses(rloo_vectorized),
    "reinforce_plus_plus": AlongEachResponse(reinforce_plus_plus, ("rewards",)),
    "reinforce_plus_plus_baseline": OfWholeResponses(reinforce_plus_plus_baseline, whitened=True),
    "remax": WithinEachGroup(remax, ("rewards", "greedy_scores")),
    "opo": OfWholeResponses(opo),
    "gpg": OfWholeResponses(gpg),
    "gdpo": OfWholeResponses(gdpo, whitened=True),
    "optimal_token_baseline": WithinEachGroup(optimal_token_baseline, _BASELINE_COLUMNS),
    "tir_optimal_token_baseline": WithinEachGroup(
        partial(optimal_token_baseline, by_policy_token=True), _BASELINE_COLUMNS
    ),
}


def estimator_of(config: AlgorithmConfig) -> Estimator:
    if config.adv_estimator in ESTIMATORS:
        return ESTIMATORS[config.adv_estimator]
    return UsersEstimator(load_named(config.adv_estimator, "algorithm.adv_estimator"))


def estimate(batch: Batch, config: AlgorithmConfig) -> Estimate:
    """Every estimator sees an episode of several sequences as one response."""
    if EPISODES in batch:
        estimated = estimate(by_episode(batch), config)
        return replace(estimated, batch=with_columns_of(batch, estimated.batch, ("advantages", "returns")))
    if not batch.policy_lengths.any():
        zeros = Rows.filled(batch.lengths.tolist(), 0.0)
        return Estimate.of(batch.with_tokens(advantages=zeros, returns=zeros))
    return estimator_of(config).estimate(batch, config)


def with_advantages(batch: Batch, config: AlgorithmConfig) -> Batch:
    """With the columns `advantages` and `returns`."""
    return estimate(batch, config).batch
