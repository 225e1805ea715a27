"""Per-token KL estimators (Schulman, 2020), and the KL penalty in the reward (Ziegler et al., 2019)."""

import torch
from torch import Tensor

from verl_like.algorithms.episodes import episode_sums
from verl_like.batch import Batch
from verl_like.config.algorithm import KlControlConfig
from verl_like.deferred import Rows, RowWriter


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, kind: str) -> Tensor:
    log_ratio = log_probs - ref_log_probs
    if kind.endswith("+"):  # the value of the estimator before the plus, with the gradient of k2
        value = kl_estimate(log_probs, ref_log_probs, kind.removesuffix("+"))
        k2 = log_ratio.square() / 2
        return value.detach() + (k2 - k2.detach())
    if kind in ("kl", "k1"):
        return log_ratio
    if kind == "abs":
        return log_ratio.abs()
    if kind in ("mse", "k2"):
        return log_ratio.square() / 2
    inverse_log_ratio = (-log_ratio).clamp(-20, 20)
    return (inverse_log_ratio.exp() - inverse_log_ratio - 1).clamp(-10, 10)


def penalised_rewards(batch: Batch, kind: str, coefficient: float) -> tuple[Rows, float]:
    """The token rewards less the penalty, and the mean over the responses of their mean token KL."""
    rewards = RowWriter(batch.offsets)
    kl_sums = []
    for part in batch.slices("rewards", "old_log_probs", "ref_log_probs"):
        kl = part.masked(kl_estimate(part.old_log_probs, part.ref_log_probs, kind))
        rewards.append(part.rewards - coefficient * kl)
        kl_sums.append(part.sum_per_sample(kl))
    lengths = episode_sums(batch, batch.policy_lengths)
    kl_means = episode_sums(batch, torch.cat(kl_sums))[lengths > 0] / lengths[lengths > 0]
    return rewards.rows(), float(kl_means.mean()) if len(kl_means) else 0.0


def next_kl_coefficient(coefficient: float, kl: float, responses: int, config: KlControlConfig) -> float:
    if config.type == "fixed":
        return coefficient
    error = min(max(kl / config.target_kl - 1, -0.2), 0.2)
    return coefficient * (1 + error * responses / config.horizon)
