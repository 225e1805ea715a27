"""Calling users' tools so that none can hold up another, or hang the run."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any

from torch.distributed import Store

from verl_like.agents.episode import Call
from verl_like.agents.limits import SharedCap
from verl_like.config.agents import MultiTurnConfig
from verl_like.errors import InputError, RunError

Work = Callable[[], Coroutine[Any, Any, Any]]


class BadCall(Exception):
    """Raise this from a tool when the model's arguments are at fault. It never counts towards an outage."""


class Guard:
    """A cap, a deadline and a count of failures for one tool. `own` is the tool's own configuration.

    The guards of one `name` and one `store` share their cap.
    """

    def __init__(self, name: str, own: Mapping[str, Any], config: MultiTurnConfig, store: Store) -> None:
        self._name = name
        self._most_failures = config.max_consecutive_failures
        self._timeout = float(own.get("timeout") or config.tool_timeout)
        size = own.get("max_concurrency") or config.max_concurrent_calls
        if not isinstance(size, int | float) or size < 1:
            raise InputError(f"{name}: config.max_concurrency must be a number of at least 1, not {size!r}.")
        # A call that has timed out gets as long again to end.
        self._cap = SharedCap(store, name, int(size), patience=2 * self._timeout)
        self._shared_loop = bool(own.get("shared_loop"))
        self._failures = 0
        self.pending = 0  # calls that run, or wait for a place

    async def __call__(self, work: Work) -> tuple[Any, Call]:
        """The result, or else a text that says what went wrong."""
        self.pending += 1
        try:
            if await self._cap.acquire():
                return await self._call(work)
            problem = f"all {self._cap.size} place(s) are held by calls that timed out and still run"
            self._count_failure(problem)
            return f"Error: {problem}", Call(self._name, "timeout")
        finally:
            self.pending -= 1

    async def _call(self, work: Work) -> tuple[Any, Call]:
        run = _on_this_loop if self._shared_loop else _in_a_thread
        start = time.monotonic()
        limit = asyncio.timeout(self._timeout)
        try:
            async with limit:
                result = await run(work, self._cap.release)
            self._failures = 0
            return result, Call(self._name, "ok", time.monotonic() - start)
        except BadCall as error:
            return f"Error: {error}", Call(self._name, "mistake", time.monotonic() - start)
        except RunError:
            raise
        except Exception as error:
            late = limit.expired()
            problem = f"no answer within {self._timeout:g} s" if late else f"{type(error).__name__}: {error}"
            self._count_failure(problem)
            return f"Error: {problem}", Call(self._name, "timeout" if late else "error", time.monotonic() - start)

    def _count_failure(self, problem: str) -> None:
        self._failures += 1
        if self._failures >= self._most_failures:
            raise RunError(
                f"{self._name} has failed {self._failures} times in a row (actor_rollout_ref.rollout.multi_turn."
                f"max_consecutive_failures), last with: {problem}"
            )


async def _on_this_loop(work: Work, on_end: Callable[[], None]) -> Any:
    try:
        return await work()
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
        except Exception as error:
            outcome.set_exception(error)
        except BaseException as error:  # it was cancelled, or it tried to exit
            outcome.set_exception(RuntimeError(repr(error)))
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
