"""An event loop that knows whose code it is running, so that one call's fault is not charged to its neighbours."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

NO_JOB = -1


@dataclass
class _Job:
    number: int
    busy_seconds: float = 0.0  # for which its code has held the thread


# A task inherits this from the code that made it.
_JOB: ContextVar[_Job] = ContextVar("job")


class JobLoop(asyncio.SelectorEventLoop):
    """`report` is told a job's number whenever that job's code starts to run, and `NO_JOB` when it pauses."""

    def __init__(self, report: Callable[[int], None] = lambda number: None) -> None:
        self._report = report
        self._busy_seconds = 0.0
        super().__init__()

    def start_job(self, number: int, start: Callable[[], Any]) -> Any:
        """Call `start` now, outside the loop. It and all the tasks that it makes count as this job."""

        def as_job() -> Any:
            _JOB.set(_Job(number))
            with self._accounted():
                return start()

        return copy_context().run(as_job)

    def own_time(self) -> float:
        """A clock for the present job, which stands still while other jobs hold the thread."""
        job = _JOB.get(_Job(NO_JOB))
        return time.monotonic() - (self._busy_seconds - job.busy_seconds)

    def excuse(self, seconds: float) -> None:
        """Put the present job's clock back, for a wait that is not its own doing."""
        _JOB.get().busy_seconds -= seconds

    def call_soon(self, callback: Any, *arguments: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        """Each step of each task is scheduled through this."""
        return super().call_soon(self._step, callback, arguments, context=context)

    def _step(self, callback: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        # asyncio records SystemExit as its task's exception, and would then also end the whole loop with it.
        with self._accounted(), contextlib.suppress(SystemExit):
            callback(*arguments)

    @contextlib.contextmanager
    def _accounted(self) -> Iterator[None]:
        job = _JOB.get(_Job(NO_JOB))
        self._report(job.number)
        started = time.monotonic()
        try:
            yield
        finally:
            seconds = time.monotonic() - started
            job.busy_seconds += seconds
            self._busy_seconds += seconds
        self._report(NO_JOB)
