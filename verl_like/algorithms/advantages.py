"""Advantage estimators. Each maps a batch with token `rewards` to per-token advantages and returns.

Sums run in float64, so that equal rewards give an advantage of exactly 0.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.schema import AlgorithmConfig

Estimator = Callable[[Batch, AlgorithmConfig], tuple[Tensor, Tensor]]


def token_rewards(batch: Batch) -> Tensor:
    """[T]: each sample's score on its last trained token."""
    trained = batch.mask.nonzero()[:, 0]
    scored = batch.policy_lengths > 0
    last = trained[batch.policy_lengths.cumsum(0)[scored] - 1]
    return torch.zeros(batch.num_tokens).index_put_((last,), batch.scores[scored].float())


def whiten(batch: Batch, per_token: Tensor) -> Tensor:
    """Zero mean and unit variance over the trained tokens of the whole batch."""
    trained = per_token[batch.mask].double()
    if len(trained) < 2:
        return torch.zeros_like(per_token)
    return torch.where(batch.mask, (per_token - trained.mean()) * torch.rsqrt(trained.var() + 1e-8), 0)


def discounted_sums(batch: Batch, per_token: Tensor, discount: float) -> Tensor:
    """[T]: the discounted sum from each trained token to its response's end. Other tokens are no time steps."""
    sums, sample = per_token[batch.mask].double(), batch.sample_of_token[batch.mask]
    reach = 1
    while reach < int(batch.policy_lengths.max()):  # each round doubles the span that a sum covers
        sums[:-reach] += discount**reach * torch.where(sample[:-reach] == sample[reach:], sums[reach:], 0)
        reach *= 2
    return torch.zeros(batch.num_tokens, dtype=torch.float64).masked_scatter_(batch.mask, sums)


class GroupStatistics:
    """Per sample: its total reward, and the size, mean and spread of its group. Untrained samples do not count."""

    def __init__(self, batch: Batch, reward: Tensor | None = None) -> None:
        self._batch = batch
        self.counted = batch.policy_lengths > 0
        self.reward = batch.sum_per_sample(batch.rewards.double()) if reward is None else reward.double()
        self.size = self.sum(torch.ones_like(self.reward))
        self.alone = torch.bincount(batch.groups)[batch.groups] == 1
        self.mean = self.sum(self.reward) / self.size.clamp(min=1)
        constant = self.max(self.reward) == -self.max(-self.reward)
        self.centred = torch.where(constant, 0, self.reward - self.mean)
        self.std = (self.sum(self.centred**2) / (self.size - 1).clamp(min=1)).sqrt()

    def sum(self, per_sample: Tensor) -> Tensor:
        return self._reduce(per_sample, "sum", 0.0)

    def max(self, per_sample: Tensor) -> Tensor:
        return self._reduce(per_sample, "amax", -torch.inf)

    def _reduce(self, per_sample: Tensor, how: str, neutral: float) -> Tensor:
        groups = self._batch.groups
        start = per_sample.new_full((self._batch.num_groups,), neutral)
        return start.scatter_reduce(0, groups, torch.where(self.counted, per_sample, neutral), how)[groups]


def gae(batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al., 2015), whitened."""
    values, sample = batch.values[batch.mask].double(), batch.sample_of_token[batch.mask]
    following = torch.zeros_like(values)
    following[:-1] = torch.where(sample[:-1] == sample[1:], values[1:], 0)
    residuals = batch.rewards.double()
    residuals[batch.mask] += config.gamma * following - values
    advantages = discounted_sums(batch, residuals, config.gamma * config.lam)
    return whiten(batch, advantages), torch.where(batch.mask, advantages + batch.values, 0)


def grpo(batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Group-relative advantages (Shao et al., 2024). A group of one has mean 0 and spread 1."""
    group = GroupStatistics(batch)
    advantage = torch.where(group.alone, group.reward, group.centred)
    if config.norm_adv_by_std_in_grpo:
        advantage = advantage / (torch.where(group.alone, 1, group.std) + 1e-6)
    return (batch.spread(advantage),) * 2


ESTIMATORS: dict[str, Estimator] = {"gae": gae, "grpo": grpo}


def with_advantages(batch: Batch, config: AlgorithmConfig) -> Batch:
    advantages, returns = ESTIMATORS[config.adv_estimator](batch, config)
    return batch.with_tokens(advantages=advantages.float(), returns=returns.float())
