"""Calling users' tools so that none can hold up another, or hang the run."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from torch.distributed import Store

from verl_like.agents.episode import Call
from verl_like.agents.guard import BadCall
from verl_like.agents.shared_cap import SharedCap
from verl_like.config.agents import MultiTurnConfig
from verl_like.errors import InputError, RunError, excerpt, summary, users_traceback

Work = Callable[[], Coroutine[Any, Any, Any]]
FIRST_FAILURES = 10
FIRST_FAILURES_DIVISOR = 20  # so that a high `max_consecutive_failures` also gives more patience at the start


@dataclass(frozen=True)
class CallResult:
    call: Call
    returned: Any = None
    error: str | None = None  # what went wrong, in the words that the model is told


class CallLimits:
    """A cap, a deadline and a count of failures for one tool. Those of one `name` and one `store` share their cap."""

    def __init__(
        self, name: str, tool_config: Mapping[str, Any], config: MultiTurnConfig, store: Store, holder: str = ""
    ) -> None:
        self._name = name
        self._most_failures = config.max_consecutive_failures
        self._timeout = float(tool_config.get("timeout") or config.tool_timeout)
        size = tool_config.get("max_concurrency") or config.max_concurrent_calls
        if not isinstance(size, int | float) or size < 1:
            raise InputError(f"{name}: config.max_concurrency must be a number of at least 1, not {size!r}.")
        # A call that has timed out gets as long again to end.
        self._cap = SharedCap(store, name, int(size), patience=2 * self._timeout, holder=holder)
        self._shared_loop = bool(tool_config.get("shared_loop"))
        self._failures_in_a_row = 0
        self._has_answered = False
        self.pending = 0  # calls that run, or wait for a place

    @property
    def never_works(self) -> bool:
        """Whether its first calls have all failed, and none is under way that could still succeed."""
        enough = max(FIRST_FAILURES, self._most_failures // FIRST_FAILURES_DIVISOR)
        return not self._has_answered and not self.pending and self._failures_in_a_row >= enough

    async def run(self, work: Work) -> CallResult:
        self.pending += 1
        try:
            if await self._cap.acquire():
                return await self._run_in_time(work)
            problem = f"all {self._cap.size} place(s) are held by calls that timed out and still run"
            return self._failed(Call(self._name, "timeout", detail=problem), problem)
        finally:
            self.pending -= 1

    async def _run_in_time(self, work: Work) -> CallResult:
        run = _on_this_loop if self._shared_loop else _in_a_thread
        start = time.monotonic()
        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline:
                returned = await run(work, self._cap.release)
        except BadCall as error:
            return CallResult(Call(self._name, "mistake", time.monotonic() - start), error=str(error))
        except RunError:
            raise
        except Exception as error:
            seconds = time.monotonic() - start
            if deadline.expired():
                problem = f"no answer within {self._timeout:g} s"
                return self._failed(Call(self._name, "timeout", seconds, detail=problem), problem)
            call = Call(self._name, "error", seconds, detail=users_traceback(error))
            return self._failed(call, f"{type(error).__name__}: {error}")
        self._failures_in_a_row = 0
        self._has_answered = True
        return CallResult(Call(self._name, "ok", time.monotonic() - start), returned)

    def _failed(self, call: Call, problem: str) -> CallResult:
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= self._most_failures:
            traceback = f"\n{call.detail}" if call.result == "error" else ""
            raise RunError(
                f"{self._name} has failed {self._failures_in_a_row} times in a row (actor_rollout_ref.rollout."
                f"multi_turn.max_consecutive_failures), last with: {excerpt(problem, 200)}{traceback}"
            )
        return CallResult(call, error=problem)


def _as_exception(error: BaseException) -> Exception:
    """`sys.exit` and its like would end more than the one call."""
    if isinstance(error, Exception):
        return error
    return RuntimeError(summary(error)).with_traceback(error.__traceback__)


async def _on_this_loop(work: Work, on_end: Callable[[], None]) -> Any:
    try:
        return await work()
    except (SystemExit, KeyboardInterrupt) as error:
        raise _as_exception(error) from None
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise _as_exception(error) from None  # it came from something that the tool awaited
    finally:
        on_end()


async def _in_a_thread(work: Work, on_end: Callable[[], None]) -> Any:
    """On a loop of its own, where even a coroutine that blocks holds up nothing. A cancellation is passed on.

    `on_end` is called when the work has really ended, which may be long after a cancellation.
    """
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(loop.run_until_complete(task))
        except BaseException as error:
            outcome.set_exception(_as_exception(error))
        try:
            loop.run_until_complete(loop.shutdown_default_executor())  # waits for `asyncio.to_thread`
        finally:
            loop.close()
            on_end()

    try:
        loop = asyncio.new_event_loop()
        task = loop.create_task(work())
        threading.Thread(target=run, daemon=True).start()
    except Exception:  # the process is out of files or threads
        on_end()
        raise
    try:
        return await asyncio.wrap_future(outcome)
    finally:
        with contextlib.suppress(RuntimeError):  # its loop has closed already
            loop.call_soon_threadsafe(task.cancel)
