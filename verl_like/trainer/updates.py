"""The optimizer updates of one step, and their metrics."""

import logging
import math
from collections.abc import Iterable
from statistics import fmean

from verl_like.algorithms.losses import for_actor_loss
from verl_like.algorithms.schedule import learning_rate
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.controller import WorkerGroup
from verl_like.dispatch import Output
from verl_like.errors import RunError
from verl_like.parallel.hardware import peak_flops
from verl_like.planning.plan import ModelShape, Plan
from verl_like.tracking.timings import Timings
from verl_like.trainer.job import Progress

log = logging.getLogger(__name__)
WORK = ("work/tokens", "work/attended_pairs", "work/scored")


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
        self._config, self._hardware, self._shapes, self._timed = config, plan.hardware, shapes, timed
        self._step, self._total_steps = before.step + 1, total_steps
        self.skipped_in_a_row = dict(before.skipped_updates)
        self.metrics: dict[str, float] = {}

    def run(self, role: str, group: WorkerGroup, mini_batches: Iterable[Batch]) -> list[Output]:
        """One update per mini-batch. Each metric is the mean over the updates that were not skipped."""
        lr = learning_rate(self._config.learner(role).optim, self._step, self._total_steps)
        if role == "actor":
            mini_batches = (for_actor_loss(mini_batch, self._config.actor) for mini_batch in mini_batches)
        with self._timed(f"update_{role}"):
            outputs = [self._checked(role, group.update(mini_batch, lr)) for mini_batch in mini_batches]
        if not outputs:
            return []
        taken = [out.sums | out.shared for out in outputs if math.isfinite(out.shared["grad_norm"])]
        names = [name for name in (taken[0] if taken else ()) if name not in WORK]
        self.metrics |= {f"{role}/{name}": fmean(update[name] for update in taken) for name in names}
        self.metrics |= {f"{role}/lr": lr, f"{role}/skipped_updates": len(outputs) - len(taken)}
        if peak := peak_flops(self._hardware):  # recomputed layers, repeated logits and fillers do not count
            flops = 3 * self._shapes[role].forward_flops(*(sum(out.sums[name] for out in outputs) for name in WORK))
            self.metrics[f"perf/mfu/{role}"] = (
                flops / self._timed.seconds[f"update_{role}"] / peak / self._hardware.ranks
            )
        return outputs

    def _checked(self, role: str, output: Output) -> Output:
        if math.isfinite(output.shared["grad_norm"]):
            self.skipped_in_a_row[role] = 0
            return output
        count = self.skipped_in_a_row[role] = self.skipped_in_a_row.get(role, 0) + 1
        log.warning("Step %d: the %s's gradient is not finite, so the update was skipped.", self._step, role)
        if count >= self._config.trainer.max_skipped_updates:
            raise RunError(
                f"Step {self._step}: the {role}'s gradient was not finite in {count} updates in a row "
                "(trainer.max_skipped_updates)."
            )
        return output
