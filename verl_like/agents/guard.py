"""Calling users' tools so that none can hold up another, or hang the run."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any

from verl_like.agents.episode import Call
from verl_like.config.agents import MultiTurnConfig
from verl_like.errors import RunError


class BadCall(Exception):
    """Raise this from a tool when the model's arguments are at fault. It never counts towards an outage."""


class Guard:
    """A cap, a deadline and a count of failures for one tool. `own` is the tool's own configuration."""

    def __init__(self, name: str, own: Mapping[str, Any], config: MultiTurnConfig, engines: int) -> None:
        self._name, self._most_failures = name, config.max_consecutive_failures
        self._timeout = float(own.get("timeout") or config.tool_timeout)
        self._places = asyncio.Semaphore(
            math.ceil((own.get("max_concurrency") or config.max_concurrent_calls) / engines)
        )
        self._shared_loop = bool(own.get("shared_loop"))
        self._failures = 0
        self.running = 0

    async def __call__(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> tuple[Any, Call]:
        """The result, or else a text that says what went wrong."""
        async with self._places:
            start, limit = time.monotonic(), asyncio.timeout(self._timeout)
            self.running += 1
            try:
                async with limit:
                    result = await (work() if self._shared_loop else _in_a_thread(work))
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
            finally:
                self.running -= 1

    def _count_failure(self, problem: str) -> None:
        self._failures += 1
        if self._failures >= self._most_failures:
            raise RunError(
                f"{self._name} has failed {self._failures} times in a row (actor_rollout_ref.rollout.multi_turn."
                f"max_consecutive_failures), last with: {problem}"
            )


async def _in_a_thread(work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    """On a loop of its own, where even a coroutine that blocks holds up nothing. A cancellation is passed on."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()
    loop = asyncio.new_event_loop()
    task = loop.create_task(work())

    def run() -> None:
        try:
            outcome.set_result(loop.run_until_complete(task))
        except Exception as error:
            outcome.set_exception(error)
        except BaseException as error:  # it was cancelled, or it tried to exit
            outcome.set_exception(RuntimeError(repr(error)))
        finally:
            loop.close()

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    finally:
        with contextlib.suppress(RuntimeError):  # its loop has closed already
            loop.call_soon_threadsafe(task.cancel)
