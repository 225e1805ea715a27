"""The loop around the steps: validate, save, log."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from verl_like.checkpoints.saving import Checkpoints
from verl_like.config import Config
from verl_like.controller import ResourcePool, WorkerGroup
from verl_like.errors import Abandoned
from verl_like.planning.plan import Plan
from verl_like.results.metrics import of_speed
from verl_like.tracking.timings import Timings
from verl_like.tracking.trackers import Tracker
from verl_like.trainer.job import Job, Progress, Trainer

log = logging.getLogger(__name__)


@dataclass
class Loop:
    config: Config
    plan: Plan
    pool: ResourcePool
    devices: WorkerGroup
    trainer: Trainer
    checkpoints: Checkpoints
    tracker: Tracker
    job: Job
    progress: Progress
    on_step: Callable[[int, dict[str, float]], bool] | None = None  # True ends the run early
    _ended_early: bool = field(default=False, init=False)

    def run(self) -> None:
        """To the last step, or until the pool is asked to stop."""
        settings, first = self.config.trainer, self.progress.step
        try:
            if settings.val_before_train or settings.val_only:
                self.pool.stage = "the first validation"
                self._log(first, self.trainer.validate(first, self.tracker))
            while not self._finished() and not self._ended_early:
                self.pool.check_stop()
                self._step()
        except Abandoned:
            log.warning("SIGTERM: stopping after step %d.", self.progress.step)
        if self.checkpoints.saves and self.progress.step > first:
            self._save()
        self.checkpoints.wait()

    def _step(self) -> None:
        settings, step, timed = self.config.trainer, self.progress.step + 1, Timings()
        self.pool.stage = f"step {step}"
        self.checkpoints.wait(only_if_done=True)
        with self._profiled(step):
            self.progress, metrics = self.trainer.step(self.progress, timed)
        if self._due(settings.save_freq):
            with timed("save_checkpoint"):
                self._save()
        if self._due(settings.test_freq):
            with timed("testing"), contextlib.suppress(Abandoned):
                metrics |= self.trainer.validate(step, self.tracker)
        memory = self.devices.memory()
        metrics |= {f"perf/{name}": max(rank[name] for rank in memory) for name in memory[0]}
        metrics |= {"training/global_step": step, "training/epoch": self.progress.position.epoch} | timed.metrics()
        self._log(step, metrics | of_speed(metrics, self.pool.size))

    def _log(self, step: int, metrics: dict[str, float]) -> None:
        self.tracker.log(step, metrics)
        if self.on_step and self.on_step(step, metrics):
            self._ended_early = True

    def _due(self, every: int) -> bool:
        return every > 0 and (self.progress.step % every == 0 or self._finished())

    def _finished(self) -> bool:
        last = self.job.last_position
        return self.progress.step >= self.job.total_steps or (last is not None and self.progress.position >= last)

    def _save(self) -> None:
        progress = replace(self.progress, queue=self.trainer.queue_state(self.progress))
        self.checkpoints.save(self.trainer.learners, progress, self.plan.background_saves)

    @contextlib.contextmanager
    def _profiled(self, step: int) -> Iterator[None]:
        profiler = self.config.global_profiler
        if step in profiler.steps:
            self.devices.start_profile()
        yield
        if step in profiler.steps:
            self.devices.stop_profile(Path(profiler.save_path).expanduser().resolve(), step)
