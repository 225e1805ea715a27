"""The loop around the steps: validate, save, log."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from verl_like.checkpoints.health import with_health_noted
from verl_like.checkpoints.progress import Progress
from verl_like.checkpoints.saving import Checkpoints
from verl_like.config import Config
from verl_like.controller import ResourcePool
from verl_like.controller.roles import DeviceGroup
from verl_like.errors import Abandoned, RunError
from verl_like.planning.plan import Plan
from verl_like.results.generations import generation_of
from verl_like.results.metrics import of_speed
from verl_like.results.ties import Ties
from verl_like.tracking.timings import Activity, Timings
from verl_like.tracking.tracker import Ending, Tracker
from verl_like.trainer.job import Job, Trainer

log = logging.getLogger(__name__)


def already_finished(job: Job, checkpoints: Checkpoints) -> bool:
    """Whether the run to be resumed has no step left, in which case this says so."""
    if job.config.trainer.val_only or not checkpoints.latest or not _is_over(job, checkpoints.progress):
        return False
    length_key = "total_training_steps" if job.config.trainer.total_training_steps else "total_epochs"
    log.warning(
        "Nothing is left to do: this run is finished, and %s holds its last step. To train on, raise trainer.%s. To "
        "start afresh, set trainer.resume_mode=disable. To validate it, set trainer.val_only=true.",
        checkpoints.latest,
        length_key,
    )
    return True


def _is_over(job: Job, progress: Progress) -> bool:
    if job.last_position is not None and progress.position >= job.last_position:
        return True
    return progress.step >= job.total_steps


@dataclass
class Loop:
    config: Config
    plan: Plan
    pool: ResourcePool
    devices: DeviceGroup
    trainer: Trainer
    checkpoints: Checkpoints
    tracker: Tracker
    job: Job
    progress: Progress
    on_step: Callable[[int, dict[str, float]], bool] | None = None  # True ends the run early
    _ended_early: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._ties = Ties(self.config, self.job.total_steps)

    def run(self) -> None:
        """To the last step, or until the pool is asked to stop."""
        first_step = self.progress.step
        interrupted = False
        try:
            if self.config.trainer.val_before_train or self.config.trainer.val_only:
                self._validate_first()
            while not _is_over(self.job, self.progress) and not self._ended_early:
                self.pool.check_stop()
                self._step()
        except Abandoned:
            log.warning("SIGTERM: stopping after step %d.", self.progress.step)
            interrupted = True
        except RunError:
            with contextlib.suppress(RunError):  # a save that is under way may still succeed
                self.checkpoints.wait()
            self.checkpoints.advise_after_divergence(self.progress)
            raise
        if self.checkpoints.saves and self.progress.step > first_step:
            self._save_last()
        self.tracker.summarise(Ending(self.progress.step, interrupted, self.checkpoints.latest))

    def _validate_first(self) -> None:
        self.pool.stage = "the first validation"
        self.tracker.show_activity(Activity("testing"))
        self._log(self.trainer.validate(self.progress.step, self.tracker))

    def _step(self) -> None:
        step = self.progress.step + 1
        timed = Timings(self.tracker.show_activity)
        self.pool.stage = f"step {step}"
        self.checkpoints.wait(only_if_done=True)

        with self._profiled(step):
            progress, metrics = self.trainer.step(self.progress, timed)
        self.progress = with_health_noted(progress, metrics)
        samples = self.trainer.last_samples
        self.checkpoints.prune_spared(self.progress.last_healthy_step)

        if self._is_due(self.config.trainer.save_freq):
            with timed("save_checkpoint"):
                self._save()
        if self._is_due(self.config.trainer.test_freq):
            with timed("testing"), contextlib.suppress(Abandoned):
                metrics |= self.trainer.validate(step, self.tracker)

        metrics |= self._ties.metrics(samples)
        metrics |= self._peak_memory()
        metrics |= {"training/global_step": step, "training/epoch": self.progress.position.epoch}
        metrics |= timed.metrics()
        metrics |= of_speed(metrics, self.pool.size)
        self._log(metrics)
        if samples:
            self.tracker.offer_sample(step, generation_of(samples[step % len(samples)]))
        self._ties.watch(step, samples)

    def _log(self, metrics: dict[str, float]) -> None:
        self.tracker.log(self.progress.step, metrics)
        if self.on_step and self.on_step(self.progress.step, metrics):
            self._ended_early = True

    def _is_due(self, every: int) -> bool:
        if every <= 0:
            return False
        return self.progress.step % every == 0 or _is_over(self.job, self.progress)

    def _save(self) -> None:
        progress = replace(self.progress, queue=self.trainer.queue_state(self.progress))
        self.checkpoints.save(self.trainer.learners, progress, self.plan.background_saves)

    def _save_last(self) -> None:
        self.tracker.show_activity(Activity("save_checkpoint"))
        self.checkpoints.wait()
        if self.checkpoints.progress.step != self.progress.step:
            self._save()
        if self.progress.last_healthy_step == self.progress.step:  # no later step will vouch for the last checkpoint
            self.checkpoints.prune_spared(self.progress.step + 1)
        self.checkpoints.wait()

    def _peak_memory(self) -> dict[str, float]:
        ranks = self.devices.memory()
        return {f"perf/{name}": max(rank[name] for rank in ranks) for name in ranks[0]}

    @contextlib.contextmanager
    def _profiled(self, step: int) -> Iterator[None]:
        profiler = self.config.global_profiler
        if step in profiler.steps:
            self.devices.start_profile()
        yield
        if step in profiler.steps:
            self.devices.stop_profile(Path(profiler.save_path).expanduser().resolve(), step)
