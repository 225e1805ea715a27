"""Policy losses, per token of a micro-batch. Some also flag the tokens that they clipped.

A micro-batch holds whole responses, and whatever concerns the whole mini-batch is already in its columns. So no
loss can depend on how the mini-batch was split.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from verl_like.config.roles import ActorConfig
from verl_like.user_code import load_named

Columns = Mapping[str, Tensor]
Flagged = tuple[Tensor, dict[str, Tensor]]
PolicyLoss = Callable[[Tensor, Columns, ActorConfig], Tensor | Flagged]
MAX_LOG_RATIO = 20.0


def response_means(per_token: Tensor, tokens: Columns) -> Tensor:
    """For each token, the mean over the trained tokens of its response."""
    mask = tokens["mask"]
    response_of_token = tokens["starts"].cumsum(0)
    zeros = per_token.new_zeros(len(per_token) + 1)
    sums = zeros.index_add(0, response_of_token, torch.where(mask, per_token, 0))
    counts = zeros.index_add(0, response_of_token, mask.to(per_token.dtype))
    means = sums / counts.clamp(min=1)
    return means[response_of_token]


def ratio_of(log_probs: Tensor, tokens: Columns) -> Tensor:
    return (log_probs - tokens["old_log_probs"]).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


class _ClipRange(NamedTuple):
    low: float  # how far below 1
    high: float  # how far above 1


def _clip_range(config: ActorConfig) -> _ClipRange:
    assert config.clip_ratio_low is not None and config.clip_ratio_high is not None
    return _ClipRange(config.clip_ratio_low, config.clip_ratio_high)


def clipped_objective(ratio: Tensor, advantages: Tensor, config: ActorConfig) -> Flagged:
    """PPO's (Schulman et al., 2017)."""
    clip = _clip_range(config)
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip.low, 1 + clip.high)
    return torch.maximum(plain, clipped), {"pg_clipfrac": clipped > plain}


def vanilla(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """With the dual clip (Ye et al., 2020)."""
    advantages = tokens["advantages"]
    loss, flags = clipped_objective(ratio_of(log_probs, tokens), advantages, config)
    ceiling = -advantages * config.clip_ratio_c
    capped = (advantages < 0) & (loss > ceiling)
    flags["pg_clipfrac_lower"] = capped
    return torch.where(capped, ceiling, loss), flags


def gspo(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """One ratio for the whole response (Zheng et al., 2025)."""
    mean_log_ratio = response_means(log_probs - tokens["old_log_probs"], tokens).detach()
    # Each token has the response's value, and a gradient of its own.
    log_ratio = mean_log_ratio + (log_probs - log_probs.detach())
    return clipped_objective(log_ratio.clamp(max=10).exp(), tokens["advantages"], config)


def geo_mean(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """The geometric mean of the clipped ratios (Zhao et al., 2025)."""
    clip = _clip_range(config)
    advantages = tokens["advantages"]
    has_advantage = advantages != 0
    log_ratio = log_probs - tokens["old_log_probs"]
    clipped = torch.where(advantages > 0, log_ratio.clamp(max=clip.high), log_ratio.clamp(min=-clip.low))
    clipped = clipped * has_advantage
    ratio = response_means(clipped, tokens).clamp(max=MAX_LOG_RATIO).exp()
    loss = -response_means(advantages, tokens) * ratio
    return loss, {"pg_clipfrac": (clipped != log_ratio) & has_advantage}


def cispo(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """The weight is clipped, and no token loses its gradient (MiniMax, 2025)."""
    clip = _clip_range(config)
    ratio = ratio_of(log_probs, tokens).detach()
    weight = ratio.clamp(1 - clip.low, 1 + clip.high)
    return -weight * tokens["advantages"] * log_probs, {"pg_clipfrac": weight != ratio}


def sapo(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Tensor:
    """A soft gate in place of the clip."""
    tau = torch.where(tokens["advantages"] > 0, config.tau_pos, config.tau_neg)
    gate = torch.sigmoid(tau * (ratio_of(log_probs, tokens) - 1))
    return -tokens["advantages"] * 4 / tau * gate


def gpg(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Tensor:
    """The plain policy gradient."""
    return -tokens["advantages"] * log_probs


def dro(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Tensor:
    """The plain policy gradient, with a penalty on the squared log-ratio."""
    beta = config.policy_loss.dro_beta or 0
    penalty = beta / 2 * (log_probs - tokens["old_log_probs"]).square()
    return gpg(log_probs, tokens, config) + penalty


def clip_cov(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """Some tokens of high covariance lose their gradient (Cui et al., 2025)."""
    loss, _ = clipped_objective(ratio_of(log_probs, tokens), tokens["advantages"], config)
    return loss * ~tokens["selected"], {"pg_clipfrac": tokens["selected"]}


def kl_cov(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Tensor:
    """The tokens of highest covariance are held near the old policy (Cui et al., 2025)."""
    penalty = config.policy_loss.ppo_kl_coef * (log_probs - tokens["old_log_probs"]).abs() * tokens["selected"]
    return -tokens["advantages"] * ratio_of(log_probs, tokens) + penalty


def dppo_tv(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """A trust region on the change of the token's probability."""
    clip = _clip_range(config)
    change = log_probs.exp() - tokens["old_log_probs"].exp()
    may_rise = change <= clip.high
    may_fall = change >= -clip.low
    return _within_trust_region(log_probs, tokens, config, may_rise, may_fall)


def dppo_kl(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """The same, on the KL between the two outcomes: this token, or any other."""
    clip = _clip_range(config)
    new = log_probs.exp()
    old = tokens["old_log_probs"].exp()
    this_token = old * (tokens["old_log_probs"] - log_probs)
    any_other = (1 - old) * ((1 - old + 1e-8) / (1 - new + 1e-8)).log()
    kl = this_token + any_other
    may_rise = (kl <= clip.high) | (new <= old)
    may_fall = (kl <= clip.low) | (new >= old)
    return _within_trust_region(log_probs, tokens, config, may_rise, may_fall)


def _within_trust_region(
    log_probs: Tensor, tokens: Columns, config: ActorConfig, may_rise: Tensor, may_fall: Tensor
) -> Flagged:
    kept = torch.where(tokens["advantages"] > 0, may_rise, may_fall)
    weight = ratio_of(log_probs, tokens).detach().clamp(max=config.clip_ratio_c)
    return -tokens["advantages"] * weight * log_probs * kept, {"pg_clipfrac": ~kept}


POLICY_LOSSES: dict[str, PolicyLoss] = {
    loss.__name__: loss for loss in (vanilla, gspo, geo_mean, cispo, sapo, gpg, dro, clip_cov, kl_cov, dppo_tv, dppo_kl)
}
# These are always averaged within each response, and then over the responses.
PER_RESPONSE = ("geo_mean", "sapo")
# These select tokens by their covariance over the whole mini-batch.
SELECTING = ("clip_cov", "kl_cov")


def policy_loss_of(config: ActorConfig) -> PolicyLoss:
    mode = config.policy_loss.loss_mode
    if mode in POLICY_LOSSES:
        return POLICY_LOSSES[mode]
    return load_named(mode, "actor_rollout_ref.actor.policy_loss.loss_mode")


def needs_zero_advantages(config: ActorConfig) -> bool:
    """Whether a response without advantage still counts. A user's loss does, unless it declares otherwise."""
    if config.entropy_coeff or (config.use_kl_loss and config.kl_loss_coef):
        return True
    mode = config.policy_loss.loss_mode
    if mode in POLICY_LOSSES:
        return mode == "dro" or mode in SELECTING
    return bool(getattr(policy_loss_of(config), "needs_zero_advantages", True))


def selected_tokens(log_probs: Tensor, tokens: Columns, config: ActorConfig, generator: torch.Generator) -> Tensor:
    """The column `selected`, from the present log-probs of a whole mini-batch."""
    settings = config.policy_loss
    mask = tokens["mask"]
    advantages = tokens["advantages"]
    covariance = (advantages - advantages[mask].mean()) * (log_probs - log_probs[mask].mean())
    if settings.loss_mode == "kl_cov":
        share = settings.kl_cov_ratio
        candidates = mask.nonzero()[:, 0]
        order = covariance[candidates].argsort(descending=True, stable=True)
    else:
        share = settings.clip_cov_ratio
        ratio = ratio_of(log_probs, {"old_log_probs": tokens.get("old_log_probs", log_probs)})
        _, flags = clipped_objective(ratio, advantages, config)
        within_bounds = (covariance > settings.clip_cov_lb) & (covariance < settings.clip_cov_ub)
        candidates = (mask & ~flags["pg_clipfrac"] & within_bounds).nonzero()[:, 0]
        order = torch.rand(len(mask), generator=generator)[candidates].argsort()
    count = max(1, int(share * int(mask.sum()))) if share else 0
    selected = torch.zeros_like(mask)
    selected[candidates[order[:count]]] = True
    return selected
