"""Rollout correction: the engine's distribution is not quite the trainer's (Yao et al., 2025).

A token's log-ratio is its log-prob under the trainer less that under the engine.
"""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from verl_like.algorithms.episodes import EPISODES, by_episode, with_columns_of
from verl_like.algorithms.moments import Moments
from verl_like.algorithms.policy_losses import MAX_LOG_RATIO
from verl_like.algorithms.returns import token_rewards, total_rewards
from verl_like.batch import Batch
from verl_like.config.algorithm import CorrectionConfig, Rejection
from verl_like.deferred import Rows, RowWriter

WEIGHT_SCOPES = {"token": "token", "sequence": "seq_sum", "geometric": "seq_mean"}


def corrected(batch: Batch, log_probs: Tensor | Rows, config: CorrectionConfig) -> tuple[Batch, dict[str, float]]:
    """With `rollout_weights`, and without the rejected tokens. `log_probs` are the trainer's."""
    if not batch.policy_lengths.any():
        return batch, {}
    if EPISODES in batch:  # an episode is weighted and rejected as a whole
        episodes = by_episode(batch.keep([EPISODES, "rewards", "rollout_log_probs"]).with_tokens(trainer=log_probs))
        episodes, of_episodes = corrected(episodes, episodes.tokens["trainer"], config)
        return with_columns_of(batch, episodes, ("rollout_weights", "mask", "rewards")), of_episodes
    compared = batch.keep(["rollout_log_probs"]).with_tokens(trainer_log_probs=log_probs)
    metrics: dict[str, float] = {}
    if config.weighs:
        weights, moments = _importance_weights(compared, config)
        batch = batch.with_tokens(rollout_weights=weights)
        metrics |= _weight_metrics(moments)
    if config.rejects:
        after = _with_mask(batch, _kept_tokens(compared, config))
        metrics |= _rejection_metrics(batch.policy_lengths, after.policy_lengths)
        batch = after
    return batch, metrics


def has_weight(batch: Batch) -> bool:
    """Whether any token is left that is neither rejected nor weighted with 0."""
    if "rollout_weights" not in batch:
        return bool(batch.policy_lengths.any())
    return any(part.trained(part.tokens["rollout_weights"]).any() for part in batch.slices("rollout_weights"))


def _log_ratios(compared: Batch) -> Iterator[tuple[Batch, Tensor]]:
    """Each slice, and the log-ratios of its tokens."""
    for part in compared.slices("trainer_log_probs", "rollout_log_probs"):
        yield part, part.masked(part.tokens["trainer_log_probs"].double() - part.rollout_log_probs)


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _over(batch: Batch, per_token: Tensor, scope: str) -> Tensor:
    """[T]: each token's own value, or its response's."""
    if scope == "token":
        return per_token
    if scope == "seq_max":
        return batch.spread(per_token.new_zeros(len(batch)).scatter_reduce(0, batch.sample_of_token, per_token, "amax"))
    sums = batch.sum_per_sample(per_token)
    if scope == "seq_sum":
        return batch.spread(sums)
    return batch.spread(sums / batch.policy_lengths.clamp(min=1))


def _importance_weights(compared: Batch, config: CorrectionConfig) -> tuple[Rows, Moments]:
    """The weights, and their moments over the trained tokens."""
    divisor = max(_mean_weight(compared, config), 1e-8) if config.rollout_is_batch_normalize else None
    all_weights = RowWriter(compared.offsets)
    moments = Moments()
    for part, log_ratios in _log_ratios(compared):
        weights = _bounded_ratios(part, log_ratios, config)
        if divisor is not None:
            weights = weights / divisor
        all_weights.append(weights)
        moments.add(part.trained(weights))
    return all_weights.rows(), moments


def _bounded_ratios(batch: Batch, log_ratios: Tensor, config: CorrectionConfig) -> Tensor:
    scope = WEIGHT_SCOPES[config.rollout_is or "token"]
    ratios = batch.masked(_ratio(_over(batch, log_ratios, scope)))
    low, high = config.weight_bounds()
    if low is None:
        return ratios.clamp(max=high)
    return ratios * ((ratios >= low) & (ratios <= high))  # a NaN stays, and shows in the gradient


def _mean_weight(compared: Batch, config: CorrectionConfig) -> float:
    """Over the tokens; or over the responses, if each has one weight."""
    moments = Moments()
    for part, log_ratios in _log_ratios(compared):
        weights = _bounded_ratios(part, log_ratios, config)
        if config.rollout_is == "token":
            moments.add(part.trained(weights))
        else:
            moments.add((part.sum_per_sample(weights) / part.policy_lengths)[part.policy_lengths > 0])
    return moments.mean


def _weight_metrics(weights: Moments) -> dict[str, float]:
    """The effective sample size is a share of the tokens: 1 if all weights are equal."""
    variance = weights.variance(correction=0)
    mean_square = variance + weights.mean**2
    return {
        "rollout_corr/rollout_is_mean": weights.mean,
        "rollout_corr/rollout_is_std": math.sqrt(variance),
        "rollout_corr/rollout_is_min": weights.min,
        "rollout_corr/rollout_is_max": weights.max,
        "rollout_corr/rollout_is_eff_sample_size": weights.mean**2 / max(mean_square, 1e-30),
    }


def _kept_tokens(compared: Batch, config: CorrectionConfig) -> Rows:
    all_kept = RowWriter(compared.offsets, np.bool_)
    for part, log_ratios in _log_ratios(compared):
        kept = part.mask
        for rejection in config.rejections():
            kept = kept & _passes(part, log_ratios, rejection)
        if config.rollout_token_veto_threshold:
            vetoes = part.sum_per_sample((log_ratios < math.log(config.rollout_token_veto_threshold)).long())
            kept = kept & (part.spread(vetoes) == 0)
        all_kept.append(kept)
    return all_kept.rows()


def _passes(batch: Batch, log_ratios: Tensor, rejection: Rejection) -> Tensor:
    if rejection.kind == "ratio":
        per_token = log_ratios
    elif rejection.kind == "k1":
        per_token = -log_ratios
    elif rejection.kind == "k2":
        per_token = log_ratios.square() / 2
    else:
        per_token = _ratio(log_ratios) - 1 - log_ratios
    statistic = _over(batch, per_token, rejection.scope)
    return (statistic >= rejection.low) & (statistic <= rejection.high)


def _rejection_metrics(tokens_before: Tensor, tokens_after: Tensor) -> dict[str, float]:
    """The arguments count each response's trained tokens."""
    lost_a_token = (tokens_after < tokens_before)[tokens_before > 0]
    return {
        "rollout_corr/rollout_rs_masked_fraction": 1 - int(tokens_after.sum()) / int(tokens_before.sum()),
        "rollout_corr/rollout_rs_seq_masked_fraction": float(lost_a_token.double().mean()),
    }


def _with_mask(batch: Batch, kept: Rows) -> Batch:
    """A response keeps its whole reward, and its place in its group's baseline."""
    if "rewards" not in batch:
        return batch.with_tokens(mask=kept)
    rewards = RowWriter(batch.offsets)
    for part in batch.with_tokens(kept=kept).slices("rewards", "kept"):
        rewards.append(_rewards_on_kept_tokens(part))
    after = batch.with_tokens(mask=kept, rewards=rewards.rows())
    return after.with_samples(total_rewards=total_rewards(batch), counted=batch.policy_lengths > 0)


def _rewards_on_kept_tokens(batch: Batch) -> Tensor:
    """The rewards of a response's rejected tokens move to its last kept token."""
    kept = batch.tokens["kept"]
    displaced = batch.sum_per_sample(batch.rewards * ~kept)
    return batch.rewards * kept + token_rewards(batch.with_tokens(mask=kept), displaced)
