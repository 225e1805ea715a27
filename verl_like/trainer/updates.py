"""The optimizer updates of one step, and their metrics."""

import logging
import math
from collections.abc import Iterable
from statistics import fmean
from typing import Protocol

from verl_like.algorithms.distillation import LARGEST, SMALLEST
from verl_like.algorithms.losses import for_actor_loss
from verl_like.algorithms.schedule import learning_rate
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.dispatch import Output
from verl_like.errors import RunError
from verl_like.parallel.hardware import peak_flops
from verl_like.planning.plan import ModelShape, Plan
from verl_like.tracking.timings import Timings
from verl_like.trainer.job import Progress

log = logging.getLogger(__name__)
WORK = ("work/tokens", "work/attended_pairs", "work/scored")
EXTREMES = {SMALLEST: min, LARGEST: max}  # the metrics that are not averaged over the updates


class Updated(Protocol):
    """The worker group of the actor or the critic, or something that calls it."""

    def update(self, mini_batch: Batch, lr: float) -> Output: ...


class Updates:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        shapes: dict[str, ModelShape],
        before: Progress,
        total_steps: int,
        timed: Timings,
    ) -> None:
        self._config = config
        self._hardware = plan.hardware
        self._shapes = shapes
        self._timed = timed
        self._step = before.step + 1
        self._total_steps = total_steps
        self.skipped_in_a_row = dict(before.skipped_updates)
        self.metrics: dict[str, float] = {}

    def run(self, role: str, group: Updated, mini_batches: Iterable[Batch]) -> list[Output]:
        """One update per mini-batch. Each metric is the mean over the updates that were not skipped."""
        lr = learning_rate(self._config.learner(role).optim, self._step, self._total_steps)
        outputs = []
        with self._timed(f"update_{role}"):
            for mini_batch in mini_batches:
                if role == "actor":
                    mini_batch = for_actor_loss(mini_batch, self._config.actor)
                outputs.append(group.update(mini_batch, lr))
                self._count_skips(role, outputs[-1])
        if outputs:
            self._add_means(role, outputs)
            self.metrics[f"{role}/lr"] = lr
            self._add_utilisation(role, outputs)
        return outputs

    def _count_skips(self, role: str, output: Output) -> None:
        if not _was_skipped(output):
            self.skipped_in_a_row[role] = 0
            return
        count = self.skipped_in_a_row.get(role, 0) + 1
        self.skipped_in_a_row[role] = count
        log.warning("Step %d: the %s's gradient is not finite, so the update was skipped.", self._step, role)
        if count >= self._config.trainer.max_skipped_updates:
            raise RunError(
                f"Step {self._step}: the {role}'s gradient was not finite in {count} updates in a row "
                "(trainer.max_skipped_updates)."
            )

    def _add_means(self, role: str, outputs: list[Output]) -> None:
        applied = [output.sums | output.shared for output in outputs if not _was_skipped(output)]
        self.metrics[f"{role}/skipped_updates"] = len(outputs) - len(applied)
        if not applied:
            return
        for name in applied[0]:
            if name not in WORK:
                combine = EXTREMES.get(name, fmean)
                self.metrics[f"{role}/{name}"] = combine([update[name] for update in applied])

    def _add_utilisation(self, role: str, outputs: list[Output]) -> None:
        """Recomputed layers, repeated logits and fillers do not count."""
        peak = peak_flops(self._hardware)
        if not peak:
            return
        tokens, attended_pairs, scored = (sum(output.sums[name] for output in outputs) for name in WORK)
        flops = 3 * self._shapes[role].forward_flops(tokens, attended_pairs, scored)  # the backward pass costs two
        seconds = self._timed.seconds[f"update_{role}"]
        self.metrics[f"perf/mfu/{role}"] = flops / seconds / peak / self._hardware.ranks


def _was_skipped(output: Output) -> bool:
    return not math.isfinite(output.shared["grad_norm"])
