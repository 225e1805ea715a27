"""Policy losses, per token of a micro-batch. Some also flag the tokens that they clipped.

A micro-batch holds whole responses, and whatever concerns the whole mini-batch is already in its columns. So no
loss can depend on how the mini-batch was split.
"""

from collections.abc import Callable, Mapping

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
    response = tokens["starts"].cumsum(0)
    zeros = per_token.new_zeros(len(per_token) + 1)
    sums = zeros.index_add(0, response, torch.where(mask, per_token, 0))
    counts = zeros.index_add(0, response, mask.to(per_token.dtype))
    return (sums / counts.clamp(min=1))[response]


def ratio_of(log_probs: Tensor, tokens: Columns) -> Tensor:
    return (log_probs - tokens["old_log_probs"]).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _limits(config: ActorConfig) -> tuple[float, float]:
    assert config.clip_ratio_low is not None and config.clip_ratio_high is not None
    return config.clip_ratio_low, config.clip_ratio_high


def clipped_objective(ratio: Tensor, advantages: Tensor, config: ActorConfig) -> Flagged:
    """PPO's (Schulman et al., 2017)."""
    low, high = _limits(config)
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), {"pg_clipfrac": clipped > plain}


def vanilla(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """With the dual clip (Ye et al., 2020)."""
    advantages = tokens["advantages"]
    loss, flags = clipped_objective(ratio_of(log_probs, tokens), advantages, config)
    ceiling = -advantages * config.clip_ratio_c
    capped = (advantages < 0) & (loss > ceiling)
    return torch.where(capped, ceiling, loss), flags | {"pg_clipfrac_lower": capped}


def gspo(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """One ratio for the whole response (Zheng et al., 2025)."""
    mean = response_means(log_probs - tokens["old_log_probs"], tokens).detach()
    return clipped_objective(
        (mean + (log_probs - log_probs.detach())).clamp(max=10).exp(), tokens["advantages"], config
    )


def geo_mean(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """The geometric mean of the clipped ratios (Zhao et al., 2025)."""
    (low, high), advantages, gap = _limits(config), tokens["advantages"], log_probs - tokens["old_log_probs"]
    clipped = torch.where(advantages > 0, gap.clamp(max=high), gap.clamp(min=-low)) * (advantages != 0)
    ratio = response_means(clipped, tokens).clamp(max=MAX_LOG_RATIO).exp()
    return -response_means(advantages, tokens) * ratio, {"pg_clipfrac": (clipped != gap) & (advantages != 0)}


def cispo(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """The weight is clipped, and no token loses its gradient (MiniMax, 2025)."""
    (low, high), ratio = _limits(config), ratio_of(log_probs, tokens).detach()
    weight = ratio.clamp(1 - low, 1 + high)
    return -weight * tokens["advantages"] * log_probs, {"pg_clipfrac": weight != ratio}


def sapo(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Tensor:
    """A soft gate in place of the clip."""
    tau = torch.where(tokens["advantages"] > 0, config.tau_pos, config.tau_neg)
    return -tokens["advantages"] * 4 / tau * torch.sigmoid(tau * (ratio_of(log_probs, tokens) - 1))


def gpg(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Tensor:
    """The plain policy gradient."""
    return -tokens["advantages"] * log_probs


def dro(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Tensor:
    penalty = (config.policy_loss.dro_beta or 0) / 2 * (log_probs - tokens["old_log_probs"]).square()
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
    (low, high), change = _limits(config), log_probs.exp() - tokens["old_log_probs"].exp()
    return _within_trust_region(log_probs, tokens, config, change <= high, change >= -low)


def dppo_kl(log_probs: Tensor, tokens: Columns, config: ActorConfig) -> Flagged:
    """The same, on the KL between the two outcomes: this token, or any other."""
    (low, high), new, old = _limits(config), log_probs.exp(), tokens["old_log_probs"].exp()
    kl = old * (tokens["old_log_probs"] - log_probs) + (1 - old) * ((1 - old + 1e-8) / (1 - new + 1e-8)).log()
    return _within_trust_region(log_probs, tokens, config, (kl <= high) | (new <= old), (kl <= low) | (new >= old))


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
    return POLICY_LOSSES.get(mode) or load_named(mode, "actor_rollout_ref.actor.policy_loss.loss_mode")


def needs_zero_advantages(config: ActorConfig) -> bool:
    """Whether a response without advantage still counts. A user's loss does, unless it declares otherwise."""
    mode = config.policy_loss.loss_mode
    default = mode in ("dro", *SELECTING) or mode not in POLICY_LOSSES
    own = getattr(policy_loss_of(config), "needs_zero_advantages", default)
    return bool(own or config.entropy_coeff or (config.use_kl_loss and config.kl_loss_coef))


def selected_tokens(log_probs: Tensor, tokens: Columns, config: ActorConfig, generator: torch.Generator) -> Tensor:
    """The column `selected`, from the present log-probs of a whole mini-batch."""
    settings, mask, advantages = config.policy_loss, tokens["mask"], tokens["advantages"]
    covariance = (advantages - advantages[mask].mean()) * (log_probs - log_probs[mask].mean())
    if settings.loss_mode == "kl_cov":
        share, candidates = settings.kl_cov_ratio, mask.nonzero()[:, 0]
        order = covariance[candidates].argsort(descending=True, stable=True)
    else:
        ratio = ratio_of(log_probs, {"old_log_probs": tokens.get("old_log_probs", log_probs)})
        unclipped = ~clipped_objective(ratio, advantages, config)[1]["pg_clipfrac"]
        within = (covariance > settings.clip_cov_lb) & (covariance < settings.clip_cov_ub)
        share, candidates = settings.clip_cov_ratio, (mask & unclipped & within).nonzero()[:, 0]
        order = torch.rand(len(mask), generator=generator)[candidates].argsort()
    count = max(1, int(share * int(mask.sum()))) if share else 0
    return torch.zeros_like(mask).index_fill_(0, candidates[order[:count]], True)
