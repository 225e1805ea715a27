"""Per-token KL estimators (Schulman, 2020), and the KL penalty in the reward (Ziegler et al., 2019)."""

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.algorithm import KlControlConfig


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, kind: str) -> Tensor:
    gap = log_probs - ref_log_probs
    if kind.endswith("+"):
        half_square = gap.square() / 2
        return kl_estimate(log_probs, ref_log_probs, kind[:-1]).detach() + (half_square - half_square.detach())
    if kind in ("kl", "k1"):
        return gap
    if kind == "abs":
        return gap.abs()
    if kind in ("mse", "k2"):
        return gap.square() / 2
    reverse = (-gap).clamp(-20, 20)
    return (reverse.exp() - reverse - 1).clamp(-10, 10)


def kl_penalty(batch: Batch, kind: str) -> tuple[Tensor, float]:
    """The KL of each trained token, and the mean over responses of their mean token KL."""
    kl = torch.where(batch.mask, kl_estimate(batch.old_log_probs, batch.ref_log_probs, kind), 0)
    counted = batch.policy_lengths > 0
    per_sample = batch.sum_per_sample(kl)[counted] / batch.policy_lengths[counted]
    return kl, float(per_sample.mean()) if len(per_sample) else 0.0


def next_kl_coefficient(coefficient: float, kl: float, responses: int, config: KlControlConfig) -> float:
    if config.type == "fixed":
        return coefficient
    error = min(max(kl / config.target_kl - 1, -0.2), 0.2)
    return coefficient * (1 + error * responses / config.horizon)
