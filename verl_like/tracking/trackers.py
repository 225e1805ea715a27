"""All the trackers that `trainer.logger` names, as one. A tracker's failure costs its own logs and nothing else."""

import importlib.util
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from verl_like.config import Config
from verl_like.config.trainer import TrainerConfig
from verl_like.errors import InputError, summary
from verl_like.tracking.console import Console, TableConsole
from verl_like.tracking.stores import File, TensorBoard, Wandb
from verl_like.tracking.timings import Activity
from verl_like.tracking.tracker import Ending, Generation, Metrics, Tracker

log = logging.getLogger(__name__)
SUPPORTED = ("console", "file", "tensorboard", "wandb")
METRICS_FILE = "metrics.jsonl"


def check_installed(config: TrainerConfig) -> None:
    for name in {"wandb", "tensorboard"}.intersection(config.logger):
        if not importlib.util.find_spec(name):
            raise InputError(f"trainer.logger has {name}, which is not installed. Install the `{name}` extra.")


class Trackers(Tracker):
    def __init__(self) -> None:
        self._trackers: dict[str, Tracker] = {}
        self._have_failed: set[str] = set()

    @classmethod
    def start(cls, config: Config, folder: Path, run_id: str, first_step: int, total_steps: int) -> Self:
        """`folder` is the run's, and `first_step` is the last step that an earlier start has done."""
        names = _chosen(config.trainer, folder)
        metrics_file = folder / METRICS_FILE
        console = TableConsole if _shows_a_table(config.trainer) else Console
        makers: dict[str, Callable[[], Tracker]] = {
            "wandb": lambda: Wandb(config.trainer, run_id, config.recorded()),  # first, as it may ask for a login
            "tensorboard": lambda: TensorBoard(config.trainer),
            "file": lambda: File(metrics_file),
            "console": lambda: console(first_step, total_steps, metrics_file if "file" in names else None),
        }
        trackers = cls()
        for name, make in makers.items():
            if name in names:
                with trackers._surviving(name):
                    trackers._trackers[name] = make()
        return trackers

    def log(self, step: int, metrics: Metrics) -> None:
        self._tell_each(lambda tracker: tracker.log(step, metrics))

    def log_generations(self, step: int, generations: Sequence[Generation]) -> None:
        self._tell_each(lambda tracker: tracker.log_generations(step, generations))

    def offer_sample(self, step: int, sample: Generation) -> None:
        self._tell_each(lambda tracker: tracker.offer_sample(step, sample))

    def show_activity(self, activity: Activity) -> None:
        self._tell_each(lambda tracker: tracker.show_activity(activity))

    def summarise(self, ending: Ending) -> None:
        self._tell_each(lambda tracker: tracker.summarise(ending))

    def close(self, failed: bool) -> None:
        self._tell_each(lambda tracker: tracker.close(failed))

    def _tell_each(self, call: Callable[[Tracker], Any]) -> None:
        """A tracker that has failed is still told: a disk may have room again, and a server may be back."""
        for name, tracker in reversed(self._trackers.items()):  # the console first
            with self._surviving(name):
                call(tracker)

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            if name not in self._have_failed:
                self._have_failed.add(name)
                log.warning(
                    "trainer.logger: %s failed (%s). The run goes on, with gaps in that log.", name, summary(error)
                )


def _chosen(config: TrainerConfig, folder: Path) -> set[str]:
    names: set[str] = set(config.logger)
    for name in sorted(names.difference(SUPPORTED)):
        log.warning("trainer.logger: %s is not supported; metrics go to %s.", name, folder / METRICS_FILE)
        names.add("file")
    if "console" in names and _shows_a_table(config):  # the table leaves most metrics out
        names.add("file")
    return names


def _shows_a_table(config: TrainerConfig) -> bool:
    if config.console == "auto":
        return sys.stdout.isatty()
    return config.console == "table"
