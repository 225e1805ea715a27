"""The few metrics that a person follows, as the rows of a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from statistics import fmean

from verl_like.tracking.text import duration, number
from verl_like.tracking.tracker import Metrics

STEP_COLUMNS = 5
CELL_COLUMNS = 7
TOKENS_PER_SECOND = "tokens per second"  # over all ranks, unlike `perf/throughput`


@dataclass(frozen=True)
class Column:
    title: str
    patterns: tuple[str, ...]  # the first that a step has is shown; several data sources are averaged

    def value(self, metrics: Metrics) -> float | None:
        for pattern in self.patterns:
            values = [value for name, value in metrics.items() if fnmatchcase(name, pattern)]
            if values:
                return fmean(values)
        return None


SPEED = (Column("sec", ("timing_s/step",)), Column("tok/s", (TOKENS_PER_SECOND,)))
REINFORCEMENT = (
    Column("reward", ("critic/score/mean",)),
    Column("val", ("val-core/*/mean@*",)),
    Column("length", ("response_length/mean",)),
    Column("entropy", ("actor/entropy",)),
    Column("KL", ("actor/distillation/loss", "actor/kl_loss", "actor/reward_kl_penalty", "actor/ppo_kl")),
    Column("grad", ("actor/grad_norm",)),
    *SPEED,
)
SUPERVISED = (
    Column("loss", ("train/loss",)),
    Column("val", ("val/loss",)),
    Column("lr", ("train/lr",)),
    Column("grad", ("train/grad_norm",)),
    *SPEED,
)


def is_supervised(metrics: Metrics) -> bool:
    return "train/loss" in metrics or "val/loss" in metrics


def header(metrics: Metrics) -> str:
    return _line("step", [column.title for column in _columns_for(metrics)], "left")


def row(step: int, metrics: Metrics, seconds_left: float | None) -> str:
    values = dict(metrics)
    if "perf/total_num_tokens" in metrics and metrics.get("timing_s/step"):
        values[TOKENS_PER_SECOND] = metrics["perf/total_num_tokens"] / metrics["timing_s/step"]
    cells = [number(column.value(values)) for column in _columns_for(metrics)]
    return _line(str(step), cells, "-" if seconds_left is None else duration(seconds_left))


def _columns_for(metrics: Metrics) -> Sequence[Column]:
    return SUPERVISED if is_supervised(metrics) else REINFORCEMENT


def _line(step: str, cells: list[str], time_left: str) -> str:
    return " ".join([step.rjust(STEP_COLUMNS), *(cell.rjust(CELL_COLUMNS) for cell in [*cells, time_left])])
