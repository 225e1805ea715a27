"""What a run tells those who follow it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from verl_like.tracking.text import number, quoted
from verl_like.tracking.timings import Activity

Metrics = Mapping[str, float]


class Generation(NamedTuple):
    prompt: str
    response: str
    score: float | None

    def shown(self) -> str:
        lines = [quoted("prompt", self.prompt), quoted("response", self.response), quoted("score", number(self.score))]
        return "\n".join(lines)


@dataclass(frozen=True)
class Ending:
    """Where a run stands when its loop is over."""

    step: int
    interrupted: bool  # by SIGTERM
    checkpoint: Path | None  # the newest


class Tracker:
    """Every tracker takes metrics. The other methods do nothing, unless a tracker has a use for them."""

    def log(self, step: int, metrics: Metrics) -> None:
        raise NotImplementedError

    def log_generations(self, step: int, generations: Sequence[Generation]) -> None:
        """The validation samples that `trainer.log_val_generations` asks for."""

    def offer_sample(self, step: int, sample: Generation) -> None:
        """One response of a training step, which the tracker may show or pass over."""

    def show_activity(self, activity: Activity) -> None:
        """May be called often, and from any thread."""

    def summarise(self, ending: Ending) -> None:
        """Called once, unless the run has failed."""

    def close(self, failed: bool) -> None:
        """Called last."""
