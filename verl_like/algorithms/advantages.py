"""Advantage estimators. Each maps a batch with token `rewards` to per-token advantages and returns.

Sums run in float64, so that equal rewards give an advantage of exactly 0.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.algorithm import AlgorithmConfig
from verl_like.errors import RunError
from verl_like.user_code import load_named

Estimator = Callable[[Batch, AlgorithmConfig], Tensor | tuple[Tensor, Tensor]]


def token_rewards(batch: Batch, scores: Tensor | None = None) -> Tensor:
    """[T]: each sample's score on its last trained token."""
    trained = batch.mask.nonzero()[:, 0]
    scored = batch.policy_lengths > 0
    last = trained[batch.policy_lengths.cumsum(0)[scored] - 1]
    return torch.zeros(batch.num_tokens).index_put_(
        (last,), (batch.scores if scores is None else scores)[scored].float()
    )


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
    """Per sample: its total reward, and the size, mean and spread of its group.

    A sample without trained tokens does not count, unless rollout correction took them.
    """

    def __init__(self, batch: Batch, reward: Tensor | None = None) -> None:
        self._batch = batch
        self.counted = batch.samples.get("counted", batch.policy_lengths > 0)
        if reward is None:
            reward = batch.samples.get("total_rewards", batch.sum_per_sample(batch.rewards.double()))
        self.reward = reward.double()
        self.size = self.sum(torch.ones_like(self.reward))
        self.alone = torch.bincount(batch.groups)[batch.groups] == 1
        self.mean = self.sum(self.reward) / self.size.clamp(min=1)
        constant = self.max(self.reward) == -self.max(-self.reward)
        self.centred = torch.where(constant, 0, self.reward - self.mean)
        self.std = (self.sum(self.centred**2) / (self.size - 1).clamp(min=1)).sqrt()

    @property
    def above_mean(self) -> Tensor:
        """A group of one has mean 0."""
        return torch.where(self.alone, self.reward, self.centred)

    def scaled(self, advantage: Tensor, config: AlgorithmConfig) -> Tensor:
        """A group of one has spread 1."""
        return (
            advantage / (torch.where(self.alone, 1, self.std) + 1e-6) if config.norm_adv_by_std_in_grpo else advantage
        )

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


def grpo(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Group-relative advantages (Shao et al., 2024)."""
    group = GroupStatistics(batch)
    return batch.spread(group.scaled(group.above_mean, config))


def grpo_passk(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Only a group's one best response has an advantage: its lead (Tang et al., 2025)."""
    group = GroupStatistics(batch)
    is_best = group.reward == group.max(group.reward)
    lead = group.reward - group.max(torch.where(is_best, -torch.inf, group.reward))
    leads = is_best & (group.sum(is_best.double()) == 1) & (group.size > 1)
    return batch.spread(group.scaled(torch.where(leads, lead, 0), config))


def rloo(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Against the mean of the others in the group (Ahmadian et al., 2024)."""
    group = GroupStatistics(batch)
    return batch.spread(group.above_mean * group.size / (group.size - 1).clamp(min=1))


def reinforce_plus_plus(batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """The whitened reward-to-go (Hu, 2025)."""
    returns = discounted_sums(batch, batch.rewards, config.gamma)
    return whiten(batch, returns), returns


def reinforce_plus_plus_baseline(batch: Batch, config: AlgorithmConfig) -> Tensor:
    return whiten(batch, batch.spread(GroupStatistics(batch).above_mean))


def remax(batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Against the score of a greedy response (Li et al., 2023)."""
    returns = discounted_sums(batch, batch.rewards, 1.0)
    return returns - batch.spread(batch.samples["greedy_scores"].float()), returns


def opo(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Against the length-weighted mean (Hao et al., 2025)."""
    group, lengths = GroupStatistics(batch), batch.policy_lengths.double()
    offset = group.sum(lengths * group.centred) / group.sum(lengths).clamp(min=1)
    return batch.spread(group.above_mean - offset)


def gpg(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Scaled up for the responses without reward (Chu et al., 2025)."""
    group = GroupStatistics(batch)
    return batch.spread(
        group.above_mean * group.counted.sum() / (group.counted & (group.reward != 0)).sum().clamp(min=1)
    )


def gdpo(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """GRPO on each of several rewards, summed and whitened."""
    total = torch.zeros(len(batch), dtype=torch.float64)
    for index, key in enumerate(config.gdpo_reward_keys):
        group = GroupStatistics(batch, batch.samples.get(f"reward/{key}", torch.full_like(total, torch.nan)))
        if group.reward[group.counted].isnan().any():
            raise RunError(f"algorithm.gdpo_reward_keys has {key!r}, which the reward function did not always return.")
        weight = config.gdpo_reward_weights[index] if config.gdpo_reward_weights else 1.0
        total += weight * torch.where(group.counted, group.scaled(group.above_mean, config), 0)
    return whiten(batch, batch.spread(total))


def optimal_token_baseline(
    batch: Batch, config: AlgorithmConfig, by_policy_token: bool = False
) -> tuple[Tensor, Tensor]:
    """At each position, the group's returns weighted by how much gradient each response has gathered so far."""
    energy = 1 - 2 * batch.old_log_probs.double().exp() + batch.tokens["sum_pi_squared"]
    if "rollout_weights" in batch:
        energy = energy * batch.tokens["rollout_weights"].square()

    def running_sum(per_token: Tensor) -> Tensor:
        return batch.spread(batch.sum_per_sample(per_token)) - discounted_sums(batch, per_token, 1.0) + per_token

    returns, weights = discounted_sums(batch, batch.rewards, 1.0), running_sum(energy)[batch.mask]
    position = torch.arange(batch.num_tokens) - batch.offsets[batch.sample_of_token]
    if by_policy_token:
        position = running_sum(batch.mask.double()).long()
    places = (batch.groups[batch.sample_of_token] * (batch.num_tokens + 1) + position)[batch.mask]
    _, place, sharing = places.unique(return_inverse=True, return_counts=True)
    baseline = place.bincount(returns[batch.mask] * weights) / (place.bincount(weights) + 1e-8)
    advantages = returns.clone()
    advantages[batch.mask] -= torch.where(sharing > 1, baseline, 0)[place]
    return advantages, returns


ESTIMATORS: dict[str, Estimator] = {
    "gae": gae,
    "grpo": grpo,
    "grpo_vectorized": grpo,
    "grpo_passk": grpo_passk,
    "rloo": rloo,
    "rloo_vectorized": lambda batch, config: rloo(batch, config) * batch.spread(~GroupStatistics(batch).alone),
    "reinforce_plus_plus": reinforce_plus_plus,
    "reinforce_plus_plus_baseline": reinforce_plus_plus_baseline,
    "remax": remax,
    "opo": opo,
    "gpg": gpg,
    "gdpo": gdpo,
    "optimal_token_baseline": optimal_token_baseline,
    "tir_optimal_token_baseline": partial(optimal_token_baseline, by_policy_token=True),
}


def estimator_of(config: AlgorithmConfig) -> Estimator:
    return ESTIMATORS.get(config.adv_estimator) or load_named(config.adv_estimator, "algorithm.adv_estimator")


def with_advantages(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Where an estimator gives no returns, the advantages stand in for them."""
    if not batch.mask.any():
        return batch.with_tokens(advantages=torch.zeros(batch.num_tokens), returns=torch.zeros(batch.num_tokens))
    found = estimator_of(config)(batch, config)
    advantages, returns = found if isinstance(found, tuple) else (found, found)
    if any(getattr(column, "shape", None) != (batch.num_tokens,) for column in (advantages, returns)):
        raise RunError(
            f"algorithm.adv_estimator={config.adv_estimator} must give one value per token; see batch.spread."
        )
    return batch.with_tokens(advantages=torch.where(batch.mask, advantages, 0).float(), returns=returns.float())
