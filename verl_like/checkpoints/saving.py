"""Saving in the background, and choosing what to resume from."""

import logging
import shutil
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from verl_like.checkpoints.progress import Progress
from verl_like.checkpoints.run_folder import UNFINISHED, RunFolder
from verl_like.checkpoints.stalls import run_unless_stalled
from verl_like.checkpoints.state import SavedRole, State, contents_to_load
from verl_like.config import Config
from verl_like.controller import WorkerGroup
from verl_like.errors import InputError, RunError
from verl_like.planning.memory import BYTES
from verl_like.planning.plan import GIB

log = logging.getLogger(__name__)
COPIES_OF_WEIGHTS = {"model": 1, "optimizer": 2, "hf_model": 1, "extra": 0}
VISIBLE_WITHIN_SECONDS = 10  # network file systems cache what they have not found


class Checkpoints:
    def __init__(self, config: Config, parameters: dict[str, int]) -> None:
        """`parameters` counts those of each trained role. This only reads; `open` takes the folder."""
        self._config, self._parameters = config, parameters
        trainer = config.trainer
        self.folder = RunFolder(trainer.folder)
        self.saves = trainer.save_freq > 0 and not trainer.val_only
        if self.saves or trainer.resume_mode == "auto":
            self.folder.refuse_foreign()
        self.latest = self._starting_point()
        self._fresh = Progress(run_id=uuid.uuid4().hex[:12])
        if self.latest:
            State.read(self.latest).check_resumable(self.latest, config, parameters)
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._superseded: list[Path] = []

    @property
    def progress(self) -> Progress:
        """Where the run goes on."""
        return State.read(self.latest).progress if self.latest else self._fresh

    def open(self) -> None:
        if self.saves:
            self.folder.lock()
            self._check_room()
            own = self.progress.step if self.latest and self.latest.parent == self.folder.path else 0
            self._superseded = [path for step, path in self.folder.steps().items() if step > own]
            if "runtime_resources" in self.folder.path.parts:
                log.warning(
                    "%s lies in the job's working_dir, which Ray deletes. Set trainer.default_local_dir.",
                    self.folder.path,
                )
        self.folder.record(self._config.recorded())

    def check_visible(self, devices: WorkerGroup) -> None:
        wanted = {"trainer.resume_from_path": self.latest} if self.latest else {}
        if self.saves:
            wanted["trainer.default_local_dir"] = self.folder.path / f"{uuid.uuid4().hex}{UNFINISHED}"
            wanted["trainer.default_local_dir"].mkdir()
        deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
        for key, path in wanted.items():
            while not all(seen := devices.can_see(path)):
                if time.monotonic() > deadline:
                    raise InputError(
                        f"{key}: {sum(seen)} of {len(seen)} ranks see {path.parent}; rank {seen.index(False)} does "
                        "not. It must be on a file system that all nodes share."
                    )
                time.sleep(1)
        if self.saves:
            wanted["trainer.default_local_dir"].rmdir()

    def load(self, learners: Mapping[str, WorkerGroup]) -> None:
        if self.latest:
            log.info("Resuming from %s.", self.latest)
            for role, group in learners.items():
                group.load(self.latest / role, contents_to_load(self._config, role))

    def save(self, learners: Mapping[str, WorkerGroup], progress: Progress, background: bool) -> None:
        """Returns once training may change the weights again."""
        self.wait()
        if self.latest and self.latest.parent == self.folder.path and self.progress.step == progress.step:
            return
        staged = self.folder.path / f"global_step_{progress.step}{UNFINISHED}"
        shutil.rmtree(staged, ignore_errors=True)
        roles = {role: SavedRole(list(self._contents(role)), self._parameters[role]) for role in learners}
        for role, group in learners.items():
            group.start_saving(staged / role, roles[role].contents, background)
        self._pending = self._writer.submit(self._finish, learners, staged, State.of(self._config, progress, roles))

    def wait(self, only_if_done: bool = False) -> None:
        """Raises what went wrong in the last save."""
        if self._pending and (self._pending.done() or not only_if_done):
            pending, self._pending = self._pending, None
            pending.result()

    def close(self) -> None:
        self._writer.shutdown(wait=False)
        self.folder.unlock()

    def _finish(self, learners: Mapping[str, WorkerGroup], staged: Path, state: State) -> None:
        step = state.progress.step
        problems = [problem for group in learners.values() for problem in group.finish_saving()]
        try:
            if problem := next(filter(None, problems), None):
                raise OSError(problem)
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

    def _publish(self, staged: Path, state: State, tick: Callable[[], None]) -> None:
        trainer = self._config.trainer
        state.write(staged)
        self.folder.set_aside(self._superseded)
        self._superseded = []
        self.latest = self.folder.publish(staged, state.progress.step, tick)
        self.folder.prune({"actor": trainer.max_actor_ckpt_to_keep, "critic": trainer.max_critic_ckpt_to_keep}, tick)

    def _contents(self, role: str) -> tuple[str, ...]:
        return self._config.learner(role).checkpoint.save_contents

    def _starting_point(self) -> Path | None:
        trainer = self._config.trainer
        if trainer.resume_mode == "resume_path":
            path = Path(trainer.resume_from_path or "").expanduser().resolve()
            if not path.is_dir():
                raise InputError(f"trainer.resume_from_path: {path} does not exist.")
            return path
        return next(reversed(self.folder.steps().values()), None) if trainer.resume_mode == "auto" else None

    def _check_room(self) -> None:
        needed = sum(
            count * BYTES[self._config.fsdp(role).model_dtype] * COPIES_OF_WEIGHTS[content]
            for role, count in self._parameters.items()
            for content in set(self._contents(role))
        )
        if needed > (free := shutil.disk_usage(self.folder.path).free):
            raise InputError(
                f"trainer.default_local_dir: a checkpoint needs {needed / GIB:.3g} GiB, and {self.folder.path} has "
                f"{free / GIB:.3g} GiB free."
            )
