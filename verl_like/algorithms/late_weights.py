"""Truncated importance weights that each rank computes within the loss.

The driver could compute them only after a forward pass over the whole batch. This way the first mini-batch needs none.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from verl_like.algorithms.advantages import ESTIMATORS
from verl_like.algorithms.policy_losses import POLICY_LOSSES, ratio_of
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.deferred import PerResponse

COLUMNS = ("engine_log_probs", "weight_limits")


def weighs_late(config: Config) -> bool:
    """Whether a weight depends on its own token alone, and nothing but a built-in policy loss reads it."""
    correction = config.algorithm.rollout_correction
    if not config.trainer.v1.is_async or correction.rollout_is != "token":
        return False
    if correction.bypass_mode or correction.rejects or correction.rollout_is_batch_normalize:
        return False
    lower_bound, _ = correction.weight_bounds()
    has_other_readers = (
        config.algorithm.adv_estimator not in ESTIMATORS
        or config.actor.policy_loss.loss_mode not in POLICY_LOSSES
        or config.actor.calculate_sum_pi_squared
        or config.distils
    )
    return lower_bound is None and not has_other_readers


def with_what_weights_need(batch: Batch, config: Config) -> Batch:
    _, limit = config.algorithm.rollout_correction.weight_bounds()
    limits = PerResponse(torch.full((len(batch),), limit), Batch.spread)
    return batch.with_tokens(engine_log_probs=batch.rows("rollout_log_probs"), weight_limits=limits)


def late_weights(old_log_probs: Tensor, tokens: Mapping[str, Tensor]) -> Tensor:
    ratios = ratio_of(old_log_probs, {"old_log_probs": tokens["engine_log_probs"]})
    return torch.where(tokens["mean_weights"] != 0, ratios.clamp(max=tokens["weight_limits"]), 0)
