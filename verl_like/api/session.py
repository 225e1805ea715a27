"""What the calls of one process share: one run at a time, the workers of the last one, and where messages go."""

import atexit
import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from verl_like.environment import quiet_libraries
from verl_like.errors import RunError

if TYPE_CHECKING:
    from verl_like.trainer.pool_sources import KeptPool, PoolSource

_running = threading.Lock()
_kept_pool: "KeptPool | None" = None


def shutdown() -> None:
    """End the workers that earlier calls have kept, and the Ray that they started. This frees the devices."""
    with _alone():
        _close()


@contextlib.contextmanager
def session(keep_workers: bool) -> Iterator["PoolSource"]:
    """Around one run."""
    global _kept_pool
    import torch

    from verl_like.trainer.pool_sources import KeptPool

    with _alone(), quiet_libraries(), torch.random.fork_rng(devices=[]):
        if _kept_pool is None:
            _kept_pool = KeptPool()
            atexit.register(_close)
        try:
            yield _kept_pool
        finally:
            if not keep_workers:
                _close()


@contextlib.contextmanager
def showing_messages() -> Iterator[None]:
    """As the commands show them, unless the caller has set up logging."""
    log = logging.getLogger("verl_like")
    with contextlib.ExitStack() as stack:
        if not log.hasHandlers():
            handler = logging.StreamHandler()
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
            if log.level == logging.NOTSET:
                log.setLevel(logging.INFO)
                stack.callback(log.setLevel, logging.NOTSET)
        yield


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    if not _running.acquire(blocking=False):
        raise RunError("Another run is under way in this process. Wait for it, or use a process for each run.")
    try:
        yield
    finally:
        _running.release()


def _close() -> None:
    if _kept_pool is not None:
        _kept_pool.close()
