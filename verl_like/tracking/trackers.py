"""Where metrics go: the console, a file, TensorBoard and wandb."""

import importlib.util
import json
import logging
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from verl_like.config.trainer import TrainerConfig
from verl_like.errors import InputError

log = logging.getLogger(__name__)

Metrics = Mapping[str, float]
Generations = Sequence[tuple[str, str, float | None]]  # input, output, score
_BREAKS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029:]| - ")


class Tracker:
    def log(self, step: int, metrics: Metrics) -> None:
        raise NotImplementedError

    def log_generations(self, step: int, generations: Generations) -> None:
        """Only some trackers show text."""

    def close(self, failed: bool) -> None:
        """Only some trackers hold anything."""


class Console(Tracker):
    def __init__(self, first_step: int, total_steps: int) -> None:
        self._bar = tqdm(total=total_steps, initial=first_step, unit="step", disable=None, dynamic_ncols=True)

    def log(self, step: int, metrics: Metrics) -> None:
        # Names hold users' text, which must not end the line or an entry.
        entries = (f"{_BREAKS.sub('_', name)}:{value:.8g}" for name, value in metrics.items())
        tqdm.write(" - ".join([f"step:{step}", *entries]), sys.stdout)
        sys.stdout.flush()
        self._bar.update(step - self._bar.n)

    def close(self, failed: bool) -> None:
        self._bar.close()


class File(Tracker):
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path

    def log(self, step: int, metrics: Metrics) -> None:
        data = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, "data": data}) + "\n")


class TensorBoard(Tracker):
    def __init__(self, config: TrainerConfig) -> None:
        from torch.utils.tensorboard import SummaryWriter

        default = f"tensorboard_log/{config.project_name}/{config.experiment_name}"
        self._writer = SummaryWriter(os.environ.get("TENSORBOARD_DIR", default))

    def log(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_generations(self, step: int, generations: Generations) -> None:
        for number, (prompt, response, score) in enumerate(generations, 1):
            lines = f"input: {prompt}\noutput: {response}\nscore: {score}".splitlines()
            # Indented, because TensorBoard reads text as Markdown.
            self._writer.add_text(f"val/generations/{number}", "\n".join("    " + line for line in lines), step)

    def close(self, failed: bool) -> None:
        self._writer.close()


class Wandb(Tracker):
    """Steps go on an axis of our own: wandb would drop the steps that a resumed run does again."""

    def __init__(self, config: TrainerConfig, run_id: str, settings: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        names: dict[str, Any] = {"project": config.project_name, "name": config.experiment_name}
        try:
            self._run = wandb.init(**names, id=run_id, resume="allow", config=settings, allow_val_change=True)
        except wandb.errors.Error as error:
            raise InputError(f"trainer.logger has wandb, which cannot start: {error}") from None
        self._run.define_metric("*", step_metric="step")
        self._table = wandb.Table

    def log(self, step: int, metrics: Metrics) -> None:
        self._run.log({**metrics, "step": step})

    def log_generations(self, step: int, generations: Generations) -> None:
        table = self._table(columns=["input", "output", "score"], data=[list(row) for row in generations])
        self._run.log({"val/generations": table, "step": step})

    def close(self, failed: bool) -> None:
        self._run.finish(int(failed))


def check_installed(config: TrainerConfig) -> None:
    for name in {"wandb", "tensorboard"}.intersection(config.logger):
        if not importlib.util.find_spec(name):
            raise InputError(f"trainer.logger has {name}, which is not installed. Install the `{name}` extra.")


class Trackers(Tracker):
    """All those that `trainer.logger` names."""

    def __init__(self, config: TrainerConfig, run_id: str, settings: dict[str, Any], steps: tuple[int, int]) -> None:
        """`steps` are those already done and the total."""
        makers = {
            "console": lambda: Console(*steps),
            "file": lambda: File(Path(config.folder).expanduser() / "metrics.jsonl"),
            "tensorboard": lambda: TensorBoard(config),
            "wandb": lambda: Wandb(config, run_id, settings),
        }
        if others := [name for name in config.logger if name not in makers]:
            log.warning(
                "trainer.logger: %s is not supported; metrics go to %s/metrics.jsonl.", others[0], config.folder
            )
        names = dict.fromkeys(name if name in makers else "file" for name in config.logger)
        self._trackers = [makers[name]() for name in names]

    def log(self, step: int, metrics: Metrics) -> None:
        for tracker in self._trackers:
            tracker.log(step, metrics)

    def log_generations(self, step: int, generations: Generations) -> None:
        for tracker in self._trackers:
            tracker.log_generations(step, generations)

    def close(self, failed: bool) -> None:
        for tracker in self._trackers:
            tracker.close(failed)
