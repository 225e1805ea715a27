"""The actor's and the critic's losses on one micro-batch.

Each returns its part of the mini-batch's loss, and its part of each metric: sums, so that parts add up.
"""

import torch
from torch import Tensor

from verl_like.algorithms import late_weights
from verl_like.algorithms.kl import kl_estimate
from verl_like.algorithms.policy_losses import POLICY_LOSSES, Columns, Flagged, policy_loss_of
from verl_like.batch import Batch
from verl_like.config.roles import ActorConfig, CriticConfig
from verl_like.extras import KEPT_IDS, ROUTES

BUILT_IN_COLUMNS = (
    "advantages", "old_log_probs", "ref_log_probs", "rollout_weights", "selected", "starts",
    "loss_weights", "policy_weights", "mean_weights", "teachers", "teacher_log_probs", *late_weights.COLUMNS,
)  # fmt: skip
TEACHER_PROMPTS = "teacher_prompts"  # an extra: for each response, the ids of its teacher's privileged prompt, or none


def for_actor_loss(mini_batch: Batch, config: ActorConfig) -> Batch:
    """Without the columns that the loss cannot read. A user's loss may read any."""
    if config.policy_loss.loss_mode in POLICY_LOSSES:
        return mini_batch.keep((*BUILT_IN_COLUMNS, ROUTES, KEPT_IDS, TEACHER_PROMPTS))
    return mini_batch


def actor_loss(outputs: Columns, tokens: Columns, config: ActorConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """`outputs` has `log_probs` and `entropy`. Without `old_log_probs` in `tokens`, the policy is the old one."""
    weights = tokens["loss_weights"]
    # A user's loss may be NaN on a token of weight 0: a filler's columns are zeros, and observations have no log-probs.
    mask = tokens["mean_weights"] != 0
    log_probs = torch.where(mask, outputs["log_probs"], 0)
    old_log_probs = torch.where(mask, tokens.get("old_log_probs", log_probs.detach()), 0)
    per_token, flags = _policy_loss(log_probs, {**tokens, "old_log_probs": old_log_probs}, config)
    per_token = torch.where(mask, per_token, 0)
    if "rollout_weights" in tokens:
        per_token = per_token * tokens["rollout_weights"]
    if "weight_limits" in tokens:
        per_token = per_token * late_weights.late_weights(old_log_probs, tokens)
    loss = (per_token * tokens.get("policy_weights", weights)).sum()

    none_clipped = torch.zeros_like(mask)
    averaged = {"pg_clipfrac": none_clipped, "pg_clipfrac_lower": none_clipped, **flags}
    averaged["ppo_kl"] = old_log_probs - log_probs
    metrics = {"pg_loss": loss, **token_means(averaged, tokens)}

    if config.entropy_coeff:
        loss = loss - config.entropy_coeff * (outputs["entropy"] * weights).sum()
    if config.use_kl_loss:
        ref_log_probs = torch.where(mask, tokens["ref_log_probs"], 0)
        kl = kl_estimate(log_probs, ref_log_probs, config.kl_loss_type)
        metrics["kl_loss"] = (kl * weights).sum()
        loss = loss + config.kl_loss_coef * metrics["kl_loss"]
    return loss, metrics


def _policy_loss(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    result = policy_loss_of(config)(log_probs, tokens, config)
    if not isinstance(result, tuple):
        result = (result, {})
    per_token, flags = result
    if per_token.shape != log_probs.shape:
        raise ValueError(f"The policy loss {config.policy_loss.loss_mode} must give one value per token.")
    return per_token, flags


def critic_loss(outputs: Columns, tokens: Columns, config: CriticConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO's clipped value loss. `outputs` has the new `values`, `tokens` the old ones."""
    values = outputs["values"]
    old_values = tokens["values"]
    returns = tokens["returns"]
    plain_error = (values - returns).square()
    clipped_values = values.clamp(old_values - config.cliprange_value, old_values + config.cliprange_value)
    clipped_error = (clipped_values - returns).square()
    loss = (torch.maximum(plain_error, clipped_error) * tokens["loss_weights"]).sum() / 2
    averaged = {"vf_clipfrac": clipped_error > plain_error, "vpred_mean": values}
    return loss, {"vf_loss": loss, **token_means(averaged, tokens)}


def token_means(per_token: Columns, tokens: Columns) -> dict[str, Tensor]:
    weights = tokens["mean_weights"]
    return {name: torch.where(weights != 0, value * weights, 0).sum() for name, value in per_token.items()}
