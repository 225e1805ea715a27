"""A run's checkpoints: loading the one it resumes from, and saving new ones in the background."""

import logging
import shutil
import time
import uuid
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from verl_like.checkpoints import damage, health
from verl_like.checkpoints.default_folder import folder_for
from verl_like.checkpoints.progress import Progress
from verl_like.checkpoints.resuming import contents_to_load, resumed_progress, starting_point
from verl_like.checkpoints.run_folder import UNFINISHED
from verl_like.checkpoints.stalls import run_unless_stalled
from verl_like.checkpoints.state import SavedRole, State
from verl_like.config import Config
from verl_like.controller.roles import DeviceGroup, LearnerGroup
from verl_like.errors import InputError, RunError
from verl_like.planning.memory import BYTES
from verl_like.planning.plan import GIB
from verl_like.sharded.checksums import Damaged
from verl_like.sharded.disk_progress import Tick

log = logging.getLogger(__name__)
COPIES_OF_WEIGHTS = {"model": 1, "optimizer": 2, "hf_model": 1, "extra": 0}
VISIBLE_WITHIN_SECONDS = 10  # network file systems cache what they have not found


class Checkpoints:
    def __init__(self, config: Config, parameters: dict[str, int], data_digest: str | None = None) -> None:
        """`parameters` counts those of each trained role. This only reads; `open` takes the folder."""
        self._config = config
        self._parameters = parameters
        self._data_digest = data_digest
        self.folder = folder_for(config, parameters)
        self.saves = config.trainer.save_freq > 0 and not config.trainer.val_only
        if self.saves or config.trainer.resume_mode == "auto":
            self.folder.refuse_if_verls()
        self.latest = starting_point(config, self.folder)
        self.progress = Progress(run_id=uuid.uuid4().hex[:12])  # that of `latest`: where the run would go on
        if self.latest:
            self.progress = resumed_progress(self.latest, config, parameters, data_digest)
        self._writer = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        self._superseded: list[Path] = []
        self._spared: list[Path] = []  # beyond the number to keep, for their health

    def open(self) -> None:
        if self.saves:
            self.folder.lock()
            self._check_room()
            last_own_step = self.progress.step if self._latest_is_in_the_folder() else 0
            self._superseded = [path for step, path in self.folder.steps().items() if step > last_own_step]
            if "runtime_resources" in self.folder.path.parts:
                log.warning(
                    "%s lies in the job's working_dir, which Ray deletes. Set trainer.default_local_dir.",
                    self.folder.path,
                )
        self.folder.record(self._config.recorded())

    def check_visible(self, devices: DeviceGroup) -> None:
        if self.latest:
            _check_visible(devices, self.latest, "trainer.resume_from_path")
        if self.saves:
            marker = self.folder.path / f"{uuid.uuid4().hex}{UNFINISHED}"
            marker.mkdir()
            _check_visible(devices, marker, "trainer.default_local_dir")
            marker.rmdir()

    def load(self, learners: Mapping[str, LearnerGroup]) -> None:
        if not self.latest:
            return
        log.info("Resuming from %s.", self.latest)
        self.advise_after_divergence(self.progress)
        with damage.naming_the_newest_whole(self.latest, learners.keys()):
            for role, group in learners.items():
                try:
                    group.load(self.latest / role, contents_to_load(self._config, role))
                except InputError as error:  # only the message comes back from a rank
                    raise Damaged(str(error)) from None

    def save(self, learners: Mapping[str, LearnerGroup], progress: Progress, background: bool) -> None:
        """Returns once training may change the weights again."""
        self.wait()
        if self._latest_is_in_the_folder() and self.progress.step == progress.step:
            return
        staged = self.folder.path / f"global_step_{progress.step}{UNFINISHED}"
        shutil.rmtree(staged, ignore_errors=True)
        roles = {role: SavedRole(list(self._contents(role)), self._parameters[role]) for role in learners}
        for role, group in learners.items():
            group.start_saving(staged / role, roles[role].contents, background)
        state = State.of(self._config, progress, roles, self._data_digest)
        self._pending.append(self._writer.submit(self._finish_saving, learners, staged, state))

    def prune_spared(self, last_healthy_step: int) -> None:
        """A checkpoint that was kept only until a newer one had proved healthy may go now."""
        if self._pending or self._spared:
            self._pending.append(self._writer.submit(self._prune_spared, last_healthy_step))

    def advise_after_divergence(self, progress: Progress) -> None:
        """If the last updates had no finite gradient, names the checkpoint to go back to."""
        if not self.latest or not any(progress.skipped_updates.values()):
            return
        saved = self.folder.checkpoints()
        step = health.last_proven(saved.keys(), progress.last_healthy_step)
        if step is not None:
            advice = f"The last healthy checkpoint is {saved[step]}. {damage.how_to_resume_from(saved[step])}"
        else:
            advice = (
                "No checkpoint is known to be from before the damage. To start afresh, perhaps with a lower learning "
                "rate, set trainer.resume_mode=disable."
            )
        log.warning("The gradient of step %d was not finite. %s", progress.step, advice)

    def wait(self, only_if_done: bool = False) -> None:
        """Raises what went wrong in the last save."""
        while self._pending and (self._pending[0].done() or not only_if_done):
            self._pending.popleft().result()

    def close(self) -> None:
        self._writer.shutdown(wait=False, cancel_futures=True)
        self.folder.unlock()

    def _finish_saving(self, learners: Mapping[str, LearnerGroup], staged: Path, state: State) -> None:
        step = state.progress.step
        failures = [failure for group in learners.values() for failure in group.finish_saving() if failure]
        try:
            if failures:
                raise OSError(failures[0])
            publish = partial(self._publish, staged, state)
            run_unless_stalled(publish, f"publishing the checkpoint of step {step}", self._config.trainer.stall_timeout)
        except OSError as error:
            free = shutil.disk_usage(self.folder.path).free / GIB
            shutil.rmtree(staged, ignore_errors=True)
            kept = f"{self.latest} is whole" if self.latest else "There is no earlier checkpoint"
            raise RunError(
                f"Saving step {step} failed, with {free:.1f} GiB free on the disk: {error}. {kept}."
            ) from None
        log.info("Saved %s.", self.latest)

    def _publish(self, staged: Path, state: State, tick: Tick) -> None:
        progress = state.progress
        state.write(staged)
        self.folder.set_aside(self._superseded)
        self._superseded = []
        self.latest = self.folder.publish(staged, progress.step, tick)
        self.progress = progress
        self._prune(progress.last_healthy_step, tick)
        if self._spared and progress.last_healthy_step < progress.step:
            log.warning(
                "Not pruning %s: no step after %d has had a finite gradient other than zero.",
                " or ".join(path.name for path in self._spared),
                progress.last_healthy_step,
            )

    def _prune_spared(self, last_healthy_step: int) -> None:
        if self._spared:
            prune = partial(self._prune, last_healthy_step)
            run_unless_stalled(prune, "pruning old checkpoints", self._config.trainer.stall_timeout)

    def _prune(self, last_healthy_step: int, tick: Tick) -> None:
        trainer = self._config.trainer
        keep = {"actor": trainer.max_actor_ckpt_to_keep, "critic": trainer.max_critic_ckpt_to_keep}
        protected_steps = health.never_pruned(self.folder.checkpoints().keys(), last_healthy_step)
        try:
            self._spared = self.folder.prune(keep, protected_steps, tick)
        except OSError as error:
            log.warning("An old checkpoint could not be removed: %s.", error)

    def _latest_is_in_the_folder(self) -> bool:
        return self.latest is not None and self.latest.parent == self.folder.path

    def _contents(self, role: str) -> tuple[str, ...]:
        return self._config.learner(role).checkpoint.save_contents

    def _check_room(self) -> None:
        needed = 0
        for role, count in self._parameters.items():
            copies = sum(COPIES_OF_WEIGHTS[content] for content in set(self._contents(role)))
            needed += copies * count * BYTES[self._config.fsdp(role).model_dtype]
        free = shutil.disk_usage(self.folder.path).free
        if needed > free:
            raise InputError(
                f"trainer.default_local_dir: a checkpoint needs {needed / GIB:.3g} GiB, and {self.folder.path} has "
                f"{free / GIB:.3g} GiB free."
            )


def _check_visible(devices: DeviceGroup, path: Path, key: str) -> None:
    deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
    while True:
        seen = devices.can_see(path)
        if all(seen):
            return
        if time.monotonic() > deadline:
            raise InputError(
                f"{key}: {sum(seen)} of {len(seen)} ranks see {path.parent}; rank {seen.index(False)} does "
                "not. It must be on a file system that all nodes share."
            )
        time.sleep(1)
