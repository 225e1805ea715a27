"""Settings of the algorithm: advantages, the KL penalty, group filtering and rollout correction."""

import math
from typing import Literal, NamedTuple

from verl_like.config.roles import KlType
from verl_like.config.section import Count, Fraction, InFile, Names, NonNegative, Positive, Section

Estimator = Literal[
    "gae", "grpo", "grpo_vectorized", "grpo_passk", "rloo", "rloo_vectorized", "reinforce_plus_plus",
    "reinforce_plus_plus_baseline", "remax", "opo", "gpg", "gdpo", "optimal_token_baseline",
    "tir_optimal_token_baseline",
]  # fmt: skip

REJECTIONS = (
    *(f"{scope}_{kind}" for scope in ("token", "seq_sum", "seq_mean") for kind in ("k1", "k2", "k3")),
    "seq_max_k2",
    "seq_max_k3",
)
# verl 0.6.1 bounds the ratio of trainer to engine, where k1 bounds its inverse.
OLD_REJECTIONS = {"token": "token_ratio", "sequence": "seq_sum_ratio", "geometric": "seq_mean_ratio"}


class KlControlConfig(Section):
    type: Literal["fixed", "adaptive"] = "fixed"
    """Whether the coefficient moves towards `target_kl`."""
    kl_coef: NonNegative = 0.001
    """Coefficient of the KL in the reward."""
    target_kl: Positive = 0.1
    """Mean KL per token that the adaptive coefficient aims at."""
    horizon: Count = 10000
    """Responses over which it adapts."""


class FilterConfig(Section):
    enable: bool = False
    """DAPO: drop the groups whose metric is constant, and generate until `train_batch_size` groups remain."""
    metric: str = "reward"
    """`reward` (also `seq_reward`, `seq_final_reward`), or an entry of the reward function's result."""
    max_num_gen_batches: int = 0
    """Rounds per step after which the run stops; 0 or less is no limit."""


class PfPpoConfig(Section):
    reweight_method: Literal["pow", "max_min", "max_random"] = "pow"
    """A response's chance: by its score's power; only the extremes; 0.4 for the best and 0.1 for the rest."""
    weight_pow: NonNegative = 2.0
    """The power."""


class Rejection(NamedTuple):
    """A statistic of the log-ratio must lie within these bounds."""

    scope: str  # token, seq_sum, seq_mean or seq_max
    kind: str  # k1, k2, k3, or ratio for the log-ratio itself
    low: float
    high: float


class CorrectionConfig(Section):
    rollout_is: Literal["token", "sequence", "geometric"] | None = None
    """Weight the policy loss by trainer's over engine's probability. Unset: `token` with 8-bit rollout, else off."""
    rollout_is_threshold: str = "2.0"
    """A number truncates the weights. `LOW_HIGH` sets those outside to 0."""
    rollout_is_batch_normalize: bool = False
    """Divide the weights by their mean."""
    rollout_rs: str | None = None
    """Rejection: a comma list of `{token,seq_sum,seq_mean}_{k1,k2,k3}` and `seq_max_{k2,k3}`; or verl 0.6's `token`,
    `sequence` or `geometric`."""
    rollout_rs_threshold: str | None = None
    """One limit for each, or one for all. For a ratio, `LOW_HIGH`, or `HIGH` with its inverse as the lower limit."""
    rollout_rs_threshold_lower: Positive | None = None
    """The lower limit, in verl 0.6's form."""
    rollout_token_veto_threshold: Positive | None = None
    """Reject a response if any token's ratio is below this."""
    bypass_mode: bool = False
    """Take the engine's log-probs as the old ones. Weights and rejection then compare the present policy with them."""
    loss_type: Literal["ppo_clip", "reinforce"] = "ppo_clip"
    """In bypass mode: the policy loss without weights, or REINFORCE with them."""

    @property
    def reinforces(self) -> bool:
        return self.bypass_mode and self.loss_type == "reinforce"

    @property
    def weighs(self) -> bool:
        return bool(self.rollout_is) and (self.reinforces or not self.bypass_mode)

    @property
    def rejects(self) -> bool:
        return bool(self.rollout_rs or self.rollout_token_veto_threshold)

    @property
    def on(self) -> bool:
        return self.bypass_mode or self.weighs or self.rejects

    def weight_bounds(self) -> tuple[float | None, float]:
        """Without a lower bound, weights are truncated."""
        low, high = _bounds("rollout_is_threshold", self.rollout_is_threshold)
        if "_" not in self.rollout_is_threshold:
            return None, high
        return low or 1 / high, high

    def rejections(self) -> list[Rejection]:
        if not self.rollout_rs:
            return []
        names = _items(self.rollout_rs)
        limits = _items(self.rollout_rs_threshold or self.rollout_is_threshold)
        if len(limits) == 1:
            limits = limits * len(names)
        if len(limits) != len(names):
            raise ValueError(f"rollout_rs_threshold has {len(limits)} limits for {len(names)} kinds of rejection")
        return [self._rejection(name, limit) for name, limit in zip(names, limits, strict=True)]

    def _rejection(self, name: str, limit: str) -> Rejection:
        if name not in (*REJECTIONS, *OLD_REJECTIONS):
            raise ValueError(f"rollout_rs has {name!r}, which is none of {', '.join(REJECTIONS)}")
        scope, _, kind = OLD_REJECTIONS.get(name, name).rpartition("_")
        low, high = _bounds("rollout_rs_threshold", limit)
        if kind in ("k2", "k3"):
            return Rejection(scope, kind, -math.inf, high)
        low = low or self.rollout_rs_threshold_lower or 1 / high
        return Rejection(scope, kind, math.log(low), math.log(high))


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _bounds(key: str, text: str) -> tuple[float | None, float]:
    first, _, second = text.rpartition("_")
    try:
        low = float(first) if first else None
        high = float(second)
        if 0 <= (low or 0) < high:
            return low, high
    except ValueError:
        pass
    raise ValueError(f"{key}={text} is neither a positive number nor LOW_HIGH")


class AlgorithmConfig(Section):
    adv_estimator: Estimator | InFile = "gae"
    """`gae` is PPO with a critic. Your own is `FILE.py:FUNCTION`."""
    gamma: Fraction = 1.0
    """Discount per policy token."""
    lam: Fraction = 1.0
    """GAE's lambda."""
    norm_adv_by_std_in_grpo: bool = True
    """Divide by the group's standard deviation. False is Dr. GRPO."""
    gdpo_reward_keys: Names = ()
    """The entries of the reward function's result that `gdpo` normalises one by one."""
    gdpo_reward_weights: tuple[float, ...] | None = None
    """Their weights. Unset: 1 each."""
    use_kl_in_reward: bool = False
    """Subtract the KL from the reference from each token's reward."""
    kl_penalty: KlType = "kl"
    """Its estimator."""
    kl_ctrl: KlControlConfig = KlControlConfig()
    use_pf_ppo: bool = False
    """Draw the step's responses again by their scores, with replacement, before the updates."""
    pf_ppo: PfPpoConfig = PfPpoConfig()
    filter_groups: FilterConfig = FilterConfig()
    rollout_correction: CorrectionConfig = CorrectionConfig()
