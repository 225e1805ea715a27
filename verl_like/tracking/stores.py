"""The trackers that keep metrics: a file, TensorBoard and wandb."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from verl_like.config.trainer import TrainerConfig
from verl_like.errors import InputError
from verl_like.tracking.tracker import Generation, Metrics, Tracker


class File(Tracker):
    def __init__(self, path: Path) -> None:
        self._path = path

    def log(self, step: int, metrics: Metrics) -> None:
        data = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        line = json.dumps({"step": step, "data": data}) + "\n"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        size_before = self._path.stat().st_size if self._path.exists() else 0
        try:
            with self._path.open("a") as file:
                file.write(line)
        except OSError:
            if self._path.is_file():  # half a line would spoil the next one too
                os.truncate(self._path, size_before)
            raise


class TensorBoard(Tracker):
    def __init__(self, config: TrainerConfig) -> None:
        from torch.utils.tensorboard import SummaryWriter

        default = f"tensorboard_log/{config.project_name}/{config.experiment_name}"
        self._writer = SummaryWriter(os.environ.get("TENSORBOARD_DIR", default))

    def log(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_generations(self, step: int, generations: Sequence[Generation]) -> None:
        for number, (prompt, response, score) in enumerate(generations, 1):
            lines = f"input: {prompt}\noutput: {response}\nscore: {score}".splitlines()
            indented = "\n".join("    " + line for line in lines)  # or TensorBoard would read it as Markdown
            self._writer.add_text(f"val/generations/{number}", indented, step)

    def close(self, failed: bool) -> None:
        self._writer.close()


class Wandb(Tracker):
    """Steps go on an axis of our own: wandb would drop the steps that a resumed run does again."""

    def __init__(self, config: TrainerConfig, run_id: str, settings: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        try:
            self._run = wandb.init(
                project=config.project_name,
                name=config.experiment_name,
                id=run_id,
                resume="allow",
                config=settings,
                allow_val_change=True,
                settings=wandb.Settings(x_disable_meta=True),  # the metadata holds the command line, secrets and all
            )
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise InputError(f"trainer.logger has wandb, which cannot start: {error}") from None
        self._run.define_metric("*", step_metric="step")
        self._table = wandb.Table

    def log(self, step: int, metrics: Metrics) -> None:
        self._run.log({**metrics, "step": step})

    def log_generations(self, step: int, generations: Sequence[Generation]) -> None:
        table = self._table(columns=["input", "output", "score"], data=[list(row) for row in generations])
        self._run.log({"val/generations": table, "step": step})

    def close(self, failed: bool) -> None:
        self._run.finish(int(failed))
