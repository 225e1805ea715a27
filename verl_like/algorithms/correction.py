"""Rollout correction: the engine's distribution is not quite the trainer's (Yao et al., 2025)."""

import math

import torch
from torch import Tensor

from verl_like.algorithms.advantages import token_rewards
from verl_like.algorithms.policy_losses import MAX_LOG_RATIO
from verl_like.batch import Batch
from verl_like.config.algorithm import CorrectionConfig, Rejection


def corrected(batch: Batch, log_probs: Tensor, config: CorrectionConfig) -> tuple[Batch, dict[str, float]]:
    """With `rollout_weights`, and without the rejected tokens. `log_probs` are the trainer's."""
    if not batch.mask.any():
        return batch, {}
    gap = torch.where(batch.mask, log_probs.double() - batch.rollout_log_probs, 0)
    metrics: dict[str, Tensor] = {}
    if config.weighs:
        weights = _weights(batch, gap, config)
        used = weights[batch.mask]
        effective = used.mean() ** 2 / used.square().mean().clamp(min=1e-30)
        spread = {"mean": used.mean(), "std": used.std(correction=0), "min": used.min(), "max": used.max()}
        metrics |= {f"rollout_is_{name}": value for name, value in (spread | {"eff_sample_size": effective}).items()}
        batch = batch.with_tokens(rollout_weights=weights.float())
    if config.rejects:
        kept, counted = batch.mask.clone(), batch.policy_lengths > 0
        for rejection in config.rejections():
            kept &= _passes(batch, gap, rejection)
        if veto := config.rollout_token_veto_threshold:
            kept &= batch.spread(batch.sum_per_sample((gap < math.log(veto)).long())) == 0
        metrics["rollout_rs_masked_fraction"] = 1 - kept.sum() / batch.mask.sum()
        metrics["rollout_rs_seq_masked_fraction"] = (batch.sum_per_sample((~kept).long()) > 0)[counted].double().mean()
        batch = _only(batch, kept)
    return batch, {f"rollout_corr/{name}": float(value) for name, value in metrics.items()}


def has_weight(batch: Batch) -> bool:
    """Whether any token is left that is neither rejected nor weighted with 0."""
    if "rollout_weights" in batch:
        return bool(batch.tokens["rollout_weights"][batch.mask].any())
    return bool(batch.mask.any())


def _exp(exponent: Tensor) -> Tensor:
    return exponent.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _over(batch: Batch, per_token: Tensor, scope: str) -> Tensor:
    """[T]: each token's own value, or its response's."""
    if scope == "token":
        return per_token
    if scope == "seq_max":
        return batch.spread(per_token.new_zeros(len(batch)).scatter_reduce(0, batch.sample_of_token, per_token, "amax"))
    sums = batch.sum_per_sample(per_token)
    return batch.spread(sums if scope == "seq_sum" else sums / batch.policy_lengths.clamp(min=1))


def _weights(batch: Batch, gap: Tensor, config: CorrectionConfig) -> Tensor:
    scope = {"token": "token", "sequence": "seq_sum", "geometric": "seq_mean"}[config.rollout_is or "token"]
    weights, (low, high) = _exp(_over(batch, gap, scope)) * batch.mask, config.weight_bounds()
    weights = weights.clamp(max=high) if low is None else weights * ((weights >= low) & (weights <= high))
    if not config.rollout_is_batch_normalize:
        return weights
    counted = batch.policy_lengths > 0
    each = weights[batch.mask] if scope == "token" else (batch.sum_per_sample(weights) / batch.policy_lengths)[counted]
    return weights / each.mean().clamp(min=1e-8)


def _passes(batch: Batch, gap: Tensor, rejection: Rejection) -> Tensor:
    per_token = {"ratio": gap, "k1": -gap, "k2": gap.square() / 2, "k3": _exp(gap) - 1 - gap}[rejection.kind]
    statistic = _over(batch, per_token, rejection.scope)
    return (statistic >= rejection.low) & (statistic <= rejection.high)


def _only(batch: Batch, kept: Tensor) -> Batch:
    """A response keeps its whole reward, and its place in its group's baseline."""
    after = batch.with_tokens(mask=kept)
    if "rewards" not in batch:
        return after
    totals = batch.sum_per_sample(batch.rewards.double())
    lost = batch.sum_per_sample(batch.rewards * ~kept)
    after = after.with_tokens(rewards=batch.rewards * kept + token_rewards(after, lost))
    return after.with_samples(total_rewards=totals, counted=batch.policy_lengths > 0)
