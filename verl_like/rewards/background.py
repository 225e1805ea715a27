"""One event loop for each process, in a thread of its own, on which its servers and clients run.

Their connections and their limits are then shared by all callers, whether those are plain functions or have loops.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, because a fork has no threads
_lock = threading.Lock()


def in_background(work: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Cancelling the future cancels the work."""
    with _lock:
        if os.getpid() not in _loops:
            loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, daemon=True).start()
            _loops[os.getpid()] = loop
    return asyncio.run_coroutine_threadsafe(work, _loops[os.getpid()])


async def from_background(work: Coroutine[Any, Any, Result]) -> Result:
    """For a caller on any loop."""
    return await asyncio.wrap_future(in_background(work))


async def all_or_none(works: list[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run side by side. The first exception cancels the others."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
