"""Rewards, their sums and their statistics: what the advantage estimators are built from.

Sums run in float64, so that equal rewards give an advantage of exactly 0.
"""

import numpy as np
import torch
from torch import Tensor

from verl_like.algorithms.episodes import EPISODES, by_episode
from verl_like.algorithms.moments import Moments
from verl_like.batch import Batch
from verl_like.config.algorithm import AlgorithmConfig
from verl_like.deferred import PerResponse, Rows


def token_rewards(batch: Batch, scores: Tensor | None = None) -> Tensor:
    """[T]: each sample's score on its last trained token."""
    if scores is None:
        scores = batch.scores
    has_trained_token = batch.policy_lengths > 0
    untrained_at_end = [int(mask[::-1].argmax()) for mask in batch.rows("mask").arrays if mask.any()]
    last_trained = batch.offsets[1:][has_trained_token] - 1 - torch.tensor(untrained_at_end, dtype=torch.int64)
    rewards = torch.zeros(batch.num_tokens)
    rewards[last_trained] = scores[has_trained_token].float()
    return rewards


def reward_column(batch: Batch) -> PerResponse | Rows:
    """Internal: each episode's score on its last trained token, less what `turn_rewards` puts on earlier ones."""
    if EPISODES not in batch and "turn_rewards" not in batch:
        return PerResponse(batch.scores, token_rewards)
    episodes = by_episode(batch.keep([EPISODES, "scores", "turn_rewards"]))
    if "turn_rewards" not in batch:
        return batch.rows_of(token_rewards(episodes))
    # In float64, so that equal scores stay equal however they are spread over the turns.
    of_turns = episodes.masked(episodes.tokens["turn_rewards"].double())
    rest = episodes.scores.float().double() - episodes.sum_per_sample(of_turns)
    is_last = token_rewards(episodes, torch.ones(len(episodes)))
    return batch.rows_of(of_turns + is_last * episodes.spread(rest))


def whiten(batch: Batch, per_token: Tensor) -> Tensor:
    """Zero mean and unit variance over the trained tokens of the whole batch."""
    return batch.masked(Whitening(Moments([batch.trained(per_token)]))(per_token))


class Whitening:
    """Internal: shifts and scales advantages by the moments of a whole step's. A lone token's becomes 0."""

    def __init__(self, moments: Moments) -> None:
        self.origin = moments.mean
        self.scale = 0.0
        if moments.count > 1:
            self.scale = float(torch.rsqrt(torch.tensor(moments.variance(), dtype=torch.float64) + 1e-8))

    def __call__(self, advantages: Tensor) -> Tensor:
        return (advantages - torch.tensor(self.origin, dtype=torch.float64)) * self.scale


def discounted_sums(batch: Batch, per_token: Tensor, discount: float) -> Tensor:
    """[T]: the discounted sum from each trained token to its response's end. Other tokens are no time steps."""
    sums = batch.trained(per_token).detach().to(torch.float64, copy=True)
    for response in by_response(batch, sums):
        length = len(response)
        reach = 1
        while reach < length:  # each round doubles the span that a sum covers
            response[:-reach] += discount**reach * response[reach:]
            reach *= 2
    return on_trained_tokens(batch, sums)


def by_response(batch: Batch, trained: Tensor) -> list[np.ndarray]:
    """Internal: a view of each response's part of `trained`, which has one entry for each trained token."""
    return np.split(trained.numpy(), batch.policy_lengths.cumsum(0)[:-1].numpy())


def on_trained_tokens(batch: Batch, trained: Tensor) -> Tensor:
    """Internal: [T], from one entry for each trained token."""
    if len(trained) == batch.num_tokens:
        return trained
    return trained.new_zeros(batch.num_tokens).masked_scatter_(batch.mask, trained)


def total_rewards(batch: Batch) -> Tensor:
    """Internal: [N], the sum of each response's token rewards."""
    rewards = batch.deferred.get("rewards")
    if isinstance(rewards, PerResponse) and rewards.lay_out is token_rewards:
        return torch.where(batch.policy_lengths > 0, rewards.values.float().double(), 0)
    return batch.compute_per_sample(lambda part: part.sum_per_sample(part.rewards.double()), "rewards")


class GroupStatistics:
    """Per sample: its total reward, and the size, mean and spread of its group.

    A sample without trained tokens does not count, unless rollout correction took them.
    """

    def __init__(self, batch: Batch, reward: Tensor | None = None) -> None:
        self._batch = batch
        self.counted = batch.samples.get("counted", batch.policy_lengths > 0)
        if reward is None:
            reward = batch.samples["total_rewards"] if "total_rewards" in batch.samples else total_rewards(batch)
        self.reward = reward.double()
        self.size = self.sum(torch.ones_like(self.reward))
        self.alone = torch.bincount(batch.groups)[batch.groups] == 1
        self.mean = self.sum(self.reward) / self.size.clamp(min=1)
        all_equal = self.max(self.reward) == -self.max(-self.reward)
        self.centred = torch.where(all_equal, 0, self.reward - self.mean)
        self.std = (self.sum(self.centred**2) / (self.size - 1).clamp(min=1)).sqrt()

    @property
    def above_mean(self) -> Tensor:
        """A group of one has mean 0."""
        return torch.where(self.alone, self.reward, self.centred)

    def scaled(self, advantage: Tensor, config: AlgorithmConfig) -> Tensor:
        """A group of one has spread 1."""
        if not config.norm_adv_by_std_in_grpo:
            return advantage
        return advantage / (torch.where(self.alone, 1, self.std) + 1e-6)

    def sum(self, per_sample: Tensor) -> Tensor:
        return self._reduce(per_sample, "sum", 0.0)

    def max(self, per_sample: Tensor) -> Tensor:
        return self._reduce(per_sample, "amax", -torch.inf)

    def _reduce(self, per_sample: Tensor, reduction: str, neutral: float) -> Tensor:
        groups = self._batch.groups
        counted = torch.where(self.counted, per_sample, neutral)
        per_group = per_sample.new_full((self._batch.num_groups,), neutral)
        return per_group.scatter_reduce(0, groups, counted, reduction)[groups]
