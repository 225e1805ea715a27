"""The log-probs of the policy that sampled, computed only where something needs them."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config.roles import RolloutConfig
from verl_like.controller import WorkerGroup
from verl_like.dispatch import Output
from verl_like.rollout.engine import Sampling
from verl_like.tracking.timings import Timings

log = logging.getLogger(__name__)


class OldPolicy:
    """For one step's batch. Everything but `learn_from` and `metrics` must come before the first update.

    With `bypass`, the engine's log-probs stand in for the old ones.
    """

    def __init__(self, actor: WorkerGroup, batch: Batch, timed: Timings, bypass: bool = False) -> None:
        self._actor, self._batch, self._timed, self._bypass = actor, batch, timed, bypass
        self._known = torch.zeros(len(batch), dtype=torch.bool)
        self._columns: dict[str, Tensor] = defaultdict(lambda: torch.zeros(batch.num_tokens))

    def column(self, name: str) -> Tensor:
        """One of the actor's outputs, for the whole batch."""
        self._compute(self._batch.policy_lengths > 0)
        return self._columns[name]

    def log_probs(self) -> Tensor:
        return self._batch.rollout_log_probs.nan_to_num() if self._bypass else self.column("log_probs")

    def attach(self, mini_batches: Sequence[Batch]) -> list[Batch]:
        """Give the mini-batches `old_log_probs`. The first goes without: its own forward pass has them exactly."""
        if self._bypass:
            return [mini.with_tokens(old_log_probs=mini.rollout_log_probs.nan_to_num()) for mini in mini_batches]
        first, later = mini_batches[:1], mini_batches[1:]
        self._compute(self._members(later) | (self._checked() & ~self._members(first)))
        without = [replace(mini, tokens=mini.tokens.exclude("old_log_probs")) for mini in first]
        return without + [mini.with_tokens(old_log_probs=self._of(mini)) for mini in later]

    def learn_from(self, ids: Tensor, output: Output) -> None:
        """Take the outputs of a pass over these samples, made before the first update."""
        places = self._batch.token_indices(ids)
        new = ~self._known[self._batch.sample_of_token[places]]
        for name, column in output.tokens.items():
            self._columns[name][places[new]] = column[new]
        self._known[ids] = True

    def metrics(self, rollout: RolloutConfig) -> dict[str, float]:
        """The entropy, and the comparison with the engine's log-probs."""
        batch = self._batch
        known = batch.mask & self._known[batch.sample_of_token]
        found = {"actor/entropy": float(self._columns["entropy"][known].mean())} if known.any() else {}
        both = known & ~batch.rollout_log_probs.isnan()
        if not both.any():
            return found | {"training/rollout_probs_diff_valid": 0}
        engine, trainer = batch.rollout_log_probs[both].double(), self._columns["log_probs"][both].double()
        gap, difference = engine - trainer, (engine.exp() - trainer.exp()).abs()
        # Top-k and top-p only ever raise the engine's log-probs, so then only the other direction is a fault.
        truncated = Sampling.of(rollout).truncates
        fault = float(((-gap).clamp(min=0) if truncated else gap.abs()).mean())
        alarm = not fault <= rollout.max_log_prob_gap
        if alarm:
            log.warning(
                "ALARM: engine and trainer log-probs differ by %.3g on average (actor_rollout_ref.rollout."
                "max_log_prob_gap=%g). The responses may not come from the policy that is trained.",
                fault,
                rollout.max_log_prob_gap,
            )
        return found | {
            "training/rollout_probs_diff_valid": 1,
            "training/rollout_probs_diff_max": float(difference.max()),
            "training/rollout_probs_diff_mean": float(difference.mean()),
            "training/rollout_probs_diff_std": float(difference.std(correction=0)),
            "training/rollout_log_probs_diff_mean": float(gap.abs().mean()),
            "training/rollout_log_probs_truncated": truncated,
            "training/rollout_alarm": alarm,
            "rollout_corr/kl": float(gap.mean()),
            "rollout_corr/k3_kl": float(((-gap).clamp(max=20).exp() + gap - 1).mean()),
            "rollout_corr/chi2_token": float((-2 * gap).clamp(max=40).exp().mean() - 1),
            "rollout_corr/training_ppl": float((-trainer.mean()).exp()),
            "rollout_corr/rollout_ppl": float((-engine.mean()).exp()),
        }

    def _checked(self) -> Tensor:
        return self._batch.sum_per_sample((~self._batch.rollout_log_probs.isnan()).long()) > 0

    def _members(self, mini_batches: Sequence[Batch]) -> Tensor:
        members = torch.zeros_like(self._known)
        for mini in mini_batches:
            members[mini.ids] = True
        return members

    def _of(self, mini_batch: Batch) -> Tensor:
        return self._columns["log_probs"][self._batch.token_indices(mini_batch.ids)]

    def _compute(self, wanted: Tensor) -> None:
        with self._timed("old_log_prob"):
            if len(ids := (wanted & ~self._known).nonzero()[:, 0]):
                self.learn_from(ids, self._actor.log_probs(self._batch.keep(()).select(ids)))
