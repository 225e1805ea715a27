"""Where a step's time goes, and how far its present phase has come."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Activity:
    """What the run is doing now."""

    phase: str
    done: int = 0
    total: int = 0  # 0 where the phase does not count its work


class Timings:
    """Phases do not overlap, and `other` is what they leave, so that together they are the step."""

    def __init__(self, show: Callable[[Activity], None] | None = None) -> None:
        """`show` is told when a phase begins, and whenever it reports."""
        self._start = time.perf_counter()
        self._show = show
        self._phase = "other"
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        self._phase = phase
        self.report(0, 0)
        yield
        self.seconds[phase] += time.perf_counter() - start

    def report(self, done: int, total: int) -> None:
        """How much of the present phase's work is done. It is cheap, and may be called from any thread."""
        if self._show:
            self._show(Activity(self._phase, done, total))

    def metrics(self) -> dict[str, float]:
        step_seconds = time.perf_counter() - self._start
        other_seconds = step_seconds - sum(self.seconds.values())
        phases = {**self.seconds, "other": other_seconds, "step": step_seconds}
        return {f"timing_s/{phase}": seconds for phase, seconds in phases.items()}
