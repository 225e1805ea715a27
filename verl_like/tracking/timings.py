"""Where a step's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Timings:
    """Phases do not overlap, and `other` is what they leave, so that together they are the step."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        step = time.perf_counter() - self._start
        phases = {**self.seconds, "other": step - sum(self.seconds.values()), "step": step}
        return {f"timing_s/{phase}": seconds for phase, seconds in phases.items()}
