"""How far the engine's log-probs are from the trainer's, and the alarm when that is too far."""

import logging
import math
from collections import defaultdict

import torch
from torch import Tensor

from verl_like.algorithms.moments import Moments
from verl_like.batch import Batch
from verl_like.config.roles import RolloutConfig
from verl_like.rollout.repeats import repeated_tokens
from verl_like.rollout.sampling import Sampling

log = logging.getLogger(__name__)


def compare_with_engine(batch: Batch, rollout: RolloutConfig) -> dict[str, float]:
    """`batch` has the token columns `rollout_log_probs`, `trainer_log_probs` and `fresh`.

    `rollout_corr/` says how far off-policy the step is, so it covers every token. The alarm and `training/` say whether
    the engine is right, so they cover only the fresh tokens, which the trainer's own weights drew.
    """
    sampling = Sampling.of(rollout)
    distance = _Distance()
    agreement = _Agreement(sampling.truncates)
    for part in batch.slices("rollout_log_probs", "trainer_log_probs", "fresh"):
        engine = part.rollout_log_probs.double()
        trainer = part.tokens["trainer_log_probs"].double()
        compared = part.mask & ~engine.isnan()
        distance.add(_entries(engine, compared), _entries(trainer, compared))

        fresh = compared & part.tokens["fresh"]
        agreement.add(_entries(engine, fresh), _entries(trainer, fresh))
        # A repetition penalty moves the log-prob of a repeated token in either direction.
        checkable = fresh & ~repeated_tokens(part) if sampling.penalises else fresh
        agreement.add_faults(_entries(engine - trainer, checkable))
    return agreement.metrics(rollout.max_log_prob_gap) | distance.metrics()


def _entries(per_token: Tensor, chosen: Tensor) -> Tensor:
    """`per_token[chosen]`. NumPy copies long runs several times as fast as torch, which builds an index."""
    if chosen.numpy().all():
        return per_token
    return torch.from_numpy(per_token.numpy()[chosen.numpy()])


class _Distance:
    def __init__(self) -> None:
        self._tokens = 0
        self._sums: dict[str, float] = defaultdict(float)

    def add(self, engine: Tensor, trainer: Tensor) -> None:
        log_ratios = trainer - engine
        ratios = log_ratios.clamp(max=20).exp()
        self._tokens += len(engine)
        self._sums["engine"] += float(engine.sum())
        self._sums["trainer"] += float(trainer.sum())
        self._sums["k1"] -= float(log_ratios.sum())
        self._sums["k3"] += float((ratios - log_ratios - 1).sum())
        self._sums["squared_ratio"] += float(ratios.square().sum())

    def metrics(self) -> dict[str, float]:
        if not self._tokens:
            return {}
        means = {name: total / self._tokens for name, total in self._sums.items()}
        return {
            "rollout_corr/kl": means["k1"],
            "rollout_corr/k3_kl": means["k3"],
            "rollout_corr/chi2_token": means["squared_ratio"] - 1,
            "rollout_corr/training_ppl": _perplexity(means["trainer"]),
            "rollout_corr/rollout_ppl": _perplexity(means["engine"]),
        }


def _perplexity(mean_log_prob: float) -> float:
    return float(torch.tensor(-mean_log_prob, dtype=torch.float64).exp())  # infinite where `math.exp` would raise


class _Agreement:
    def __init__(self, truncated: bool) -> None:
        self._truncated = truncated
        self._prob_differences = Moments()
        self._sum_of_gaps = 0.0
        self._sum_of_faults = 0.0
        self._checked_tokens = 0

    def add(self, engine: Tensor, trainer: Tensor) -> None:
        self._prob_differences.add((engine.exp() - trainer.exp()).abs())
        self._sum_of_gaps += float((engine - trainer).abs().sum())

    def add_faults(self, gaps: Tensor) -> None:
        """Top-k and top-p only ever raise the engine's log-probs, so with them only the other direction is a fault."""
        faults = (-gaps).clamp(min=0) if self._truncated else gaps.abs()
        self._sum_of_faults += float(faults.sum())
        self._checked_tokens += len(faults)

    def metrics(self, limit: float) -> dict[str, float]:
        differences = self._prob_differences
        if not differences.count:
            return {"training/rollout_probs_diff_valid": 0}
        mean_fault = self._sum_of_faults / max(self._checked_tokens, 1)
        alarm = math.isnan(mean_fault) or mean_fault > limit
        if alarm:
            log.warning(
                "ALARM: engine and trainer log-probs differ by %.3g on average (actor_rollout_ref.rollout."
                "max_log_prob_gap=%g). The responses may not come from the policy that is trained.",
                mean_fault,
                limit,
            )
        return {
            "training/rollout_probs_diff_valid": 1,
            "training/rollout_probs_diff_max": differences.max,
            "training/rollout_probs_diff_mean": differences.mean,
            "training/rollout_probs_diff_std": math.sqrt(differences.variance(correction=0)),
            "training/rollout_log_probs_diff_mean": self._sum_of_gaps / differences.count,
            "training/rollout_log_probs_truncated": self._truncated,
            "training/rollout_alarm": alarm,
        }
