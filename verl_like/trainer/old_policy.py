"""The log-probs of the policy that sampled, computed only where something needs them."""

import logging
from collections.abc import Sequence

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
    """For one step's batch. Everything but `learn_from` and `metrics` must come before the first update."""

    def __init__(self, actor: WorkerGroup, batch: Batch, timed: Timings) -> None:
        self._actor, self._batch, self._timed = actor, batch, timed
        self._known = torch.zeros(len(batch), dtype=torch.bool)
        self._columns = {name: torch.zeros(batch.num_tokens) for name in ("log_probs", "entropy")}

    def all_log_probs(self) -> Tensor:
        self._compute(self._batch.policy_lengths > 0)
        return self._columns["log_probs"]

    def attach(self, mini_batches: Sequence[Batch]) -> list[Batch]:
        """Give the mini-batches `old_log_probs`. The first goes without, if its own forward pass can supply them."""
        if not mini_batches:
            self._compute(self._checked())
            return []
        first, later = self._members(mini_batches[:1]), self._members(mini_batches[1:])
        supplies_its_own = not (first & (later | self._known)).any()
        self._compute(later | (self._checked() & ~first if supplies_its_own else self._checked() | first))
        return [
            mini if index == 0 and supplies_its_own else mini.with_tokens(old_log_probs=self._of(mini))
            for index, mini in enumerate(mini_batches)
        ]

    def learn_from(self, mini_batches: Sequence[Batch], updates: Sequence[Output]) -> None:
        if updates and updates[0].tokens:
            self._record(mini_batches[0].ids, updates[0])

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
                self._record(ids, self._actor.log_probs(self._batch.keep(()).select(ids)))

    def _record(self, ids: Tensor, output: Output) -> None:
        self._known[ids] = True
        places = self._batch.token_indices(ids)
        for name, column in self._columns.items():
            column[places] = output.tokens[name]
