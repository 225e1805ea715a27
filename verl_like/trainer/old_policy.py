"""The log-probs of the policy before the step's updates, computed only where something needs them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.config.roles import RolloutConfig
from verl_like.controller.roles import ActorGroup
from verl_like.deferred import Rows
from verl_like.dispatch import Output
from verl_like.extras import ROUTES
from verl_like.results.engine_check import compare_with_engine
from verl_like.rollout.extras import with_routes
from verl_like.tracking.timings import Timings
from verl_like.trainer.passes import parts_for_calls
from verl_like.workers.actor import ActorWorker


class OldPolicy:
    """For one step's batch. Everything but `learn_from` and `metrics` must come before the first update.

    In bypass mode, the engine's log-probs stand in for the old ones. `fresh` is the column of `fresh_tokens`.
    """

    def __init__(self, config: Config, actor: ActorGroup, batch: Batch, fresh: Rows, timed: Timings) -> None:
        self._config = config
        self._actor = actor
        self._batch = batch
        self._fresh = fresh
        self._timed = timed
        self._bypass = config.algorithm.rollout_correction.bypass_mode
        self._wanted_columns = ["log_probs"]
        if config.actor.calculate_sum_pi_squared:
            self._wanted_columns.append("sum_pi_squared")

        # For each sample: whether the actor has seen it, and what it gave. Until then, those are zeros.
        self._computed = torch.zeros(len(batch), dtype=torch.bool)
        self._entropy_sums = torch.zeros(len(batch), dtype=torch.float64)
        zeros = Rows.filled(batch.lengths.tolist(), 0.0)
        self._arrays = {name: list(zeros.arrays) for name in self._wanted_columns}
        self._routes: dict[int, np.ndarray] = {}  # by sample, under R2

    def column(self, name: str) -> Rows:
        """One of the actor's outputs, for the whole batch."""
        self._compute(self._batch.policy_lengths > 0)
        return Rows(tuple(self._arrays[name]))

    def log_probs(self) -> Rows:
        return _engine_log_probs(self._batch) if self._bypass else self.column("log_probs")

    def attach(self, mini_batches: Sequence[Batch]) -> list[Batch]:
        """Give the mini-batches `old_log_probs`. The first goes without: its own forward pass has them exactly."""
        if self._bypass:
            return [mini.with_tokens(old_log_probs=_engine_log_probs(mini)) for mini in mini_batches]
        first = mini_batches[:1]
        later = mini_batches[1:]
        self._compute(self._members(later) | (self._has_engine_log_probs & ~self._members(first)))
        log_probs = Rows(self._arrays["log_probs"])
        if self._routes:
            later = [with_routes(mini, [self._routes.get(sample) for sample in mini.ids.tolist()]) for mini in later]
        attached = [mini.without("old_log_probs") for mini in first]
        attached += [mini.with_tokens(old_log_probs=log_probs.select(mini.ids)) for mini in later]
        return attached

    def lacks_any_of(self, batch: Batch) -> bool:
        """Whether `learn_from` would learn anything from a pass over these samples."""
        return not self._computed[batch.ids].all()

    def learn_from(self, batch: Batch, output: Output) -> None:
        """Take the outputs of a pass over some of the samples, made before the first update."""
        places = (~self._computed[batch.ids]).nonzero()[:, 0]  # in `batch`, of the samples that are new
        ids = batch.ids[places]
        for name, column in output.tokens.items():
            for sample, array in zip(ids.tolist(), batch.rows_of(column).select(places).arrays, strict=True):
                self._arrays[name][sample] = array
        if ROUTES in output.extras:
            self._routes.update(zip(ids.tolist(), (output.extras[ROUTES][place] for place in places), strict=True))
        self._entropy_sums[ids] = output.samples["entropy"][places]
        self._computed[ids] = True

    def metrics(self, rollout: RolloutConfig) -> dict[str, float]:
        """The entropy, and the comparison with the engine's log-probs."""
        metrics = {}
        tokens = int(self._batch.policy_lengths[self._computed].sum())
        if tokens:
            metrics["actor/entropy"] = float(self._entropy_sums.sum()) / tokens
        both = self._batch.with_tokens(trainer_log_probs=Rows(self._arrays["log_probs"]), fresh=self._fresh)
        return metrics | compare_with_engine(both.select(self._computed & self._has_engine_log_probs), rollout)

    @cached_property
    def _has_engine_log_probs(self) -> Tensor:
        """[N]: on a trained token."""
        rows = zip(self._batch.rows("rollout_log_probs").arrays, self._batch.rows("mask").arrays, strict=True)
        return torch.tensor([bool((mask & ~np.isnan(log_probs)).any()) for log_probs, mask in rows], dtype=torch.bool)

    def _members(self, mini_batches: Sequence[Batch]) -> Tensor:
        members = torch.zeros_like(self._computed)
        for mini in mini_batches:
            members[mini.ids] = True
        return members

    def _compute(self, wanted: Tensor) -> None:
        with self._timed("old_log_prob"):
            missing = self._batch.select(wanted & ~self._computed)
            if not len(missing):
                return
            for part in parts_for_calls(missing, self._config):
                output = self._actor.call_split(ActorWorker.log_probs, part, columns=self._wanted_columns)
                self.learn_from(part, output)


def _engine_log_probs(batch: Batch) -> Rows:
    """With 0 where the engine gave none. Only such responses are copied."""
    arrays = batch.rows("rollout_log_probs").arrays
    return Rows([array if np.isfinite(array).all() else np.nan_to_num(array) for array in arrays])
