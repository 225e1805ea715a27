"""The actor's and the critic's losses on one micro-batch.

Each returns its part of the mini-batch's loss, and its part of each metric: sums, so that parts add up.
"""

import torch
from torch import Tensor

from verl_like.algorithms.kl import kl_estimate
from verl_like.algorithms.policy_losses import POLICY_LOSSES, Columns, policy_loss_of
from verl_like.batch import Batch
from verl_like.config.roles import ActorConfig, CriticConfig

BUILT_IN_COLUMNS = (
    "advantages", "old_log_probs", "ref_log_probs", "rollout_weights", "selected", "starts",
    "loss_weights", "policy_weights", "mean_weights",
)  # fmt: skip


def for_actor_loss(mini_batch: Batch, config: ActorConfig) -> Batch:
    """Without the columns that the loss cannot read. A user's loss may read any."""
    if config.policy_loss.loss_mode in POLICY_LOSSES:
        return mini_batch.keep(BUILT_IN_COLUMNS)
    return mini_batch


def actor_loss(outputs: Columns, tokens: Columns, config: ActorConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """`outputs` has `log_probs` and `entropy`. Without `old_log_probs` in `tokens`, the policy is the old one."""
    weights = tokens["loss_weights"]
    # A user's loss may be NaN on a token of weight 0: a filler's columns are zeros, and observations have no log-probs.
    mask = tokens["mean_weights"] != 0
    log_probs = torch.where(mask, outputs["log_probs"], 0)
    old_log_probs = torch.where(mask, tokens.get("old_log_probs", log_probs.detach()), 0)
    found = policy_loss_of(config)(log_probs, {**tokens, "old_log_probs": old_log_probs}, config)
    per_token, flags = found if isinstance(found, tuple) else (found, {})
    if per_token.shape != mask.shape:
        raise ValueError(f"The policy loss {config.policy_loss.loss_mode} must give one value per token.")
    per_token = torch.where(mask, per_token, 0)
    loss = (per_token * tokens.get("rollout_weights", 1) * tokens.get("policy_weights", weights)).sum()
    flags = dict.fromkeys(("pg_clipfrac", "pg_clipfrac_lower"), torch.zeros_like(mask)) | flags
    metrics = {"pg_loss": loss} | _token_means({**flags, "ppo_kl": old_log_probs - log_probs}, tokens)
    if config.entropy_coeff:
        loss = loss - config.entropy_coeff * (outputs["entropy"] * weights).sum()
    if config.use_kl_loss:
        kl = kl_estimate(log_probs, torch.where(mask, tokens["ref_log_probs"], 0), config.kl_loss_type)
        metrics["kl_loss"] = (kl * weights).sum()
        loss = loss + config.kl_loss_coef * metrics["kl_loss"]
    return loss, metrics


def critic_loss(outputs: Columns, tokens: Columns, config: CriticConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO's clipped value loss. `outputs` has the new `values`, `tokens` the old ones."""
    values, old, returns = outputs["values"], tokens["values"], tokens["returns"]
    plain = (values - returns).square()
    clipped = (values.clamp(old - config.cliprange_value, old + config.cliprange_value) - returns).square()
    loss = (torch.maximum(plain, clipped) * tokens["loss_weights"]).sum() / 2
    return loss, {"vf_loss": loss} | _token_means({"vf_clipfrac": clipped > plain, "vpred_mean": values}, tokens)


def _token_means(per_token: Columns, tokens: Columns) -> dict[str, Tensor]:
    weights = tokens["mean_weights"]
    return {name: torch.where(weights != 0, value * weights, 0).sum() for name, value in per_token.items()}
