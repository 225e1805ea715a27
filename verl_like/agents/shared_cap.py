"""A cap on the calls that run at once, which all engines share."""

import asyncio
import time

from torch.distributed import Store

POLL_SECONDS = 0.01


class SharedCap:
    """A semaphore in the store that the ranks share. Caps with one `key` count together, in any process.

    `holder` names the engine. A new cap gives back the places that a dead engine of the same name still had.
    """

    def __init__(self, store: Store, key: str, size: int, patience: float, holder: str = "") -> None:
        self.size = size
        self._store = store
        self._running_key = f"caps/{key}/running"
        self._started_key = f"caps/{key}/started"
        self._holder_key = f"caps/{key}/holders/{holder}" if holder else None
        self._patience = patience
        self._queue = asyncio.Lock()  # only the first in this engine's queue asks the store
        self._started = 0  # calls so far, as last seen
        self._started_seen_at = time.monotonic()
        if self._holder_key:
            self.release(places=store.add(self._holder_key, 0))

    async def acquire(self) -> bool:
        """False if the calls that hold the places have all run for over `patience` seconds."""
        async with self._queue:
            while not self._take_place():
                if self._seconds_since_a_start() > self._patience:
                    return False
                await asyncio.sleep(POLL_SECONDS)
            return True

    def release(self, places: int = 1) -> None:
        """From any thread."""
        if self._holder_key:
            self._store.add(self._holder_key, -places)
        self._store.add(self._running_key, -places)

    def _take_place(self) -> bool:
        if self._store.add(self._running_key, 0) >= self.size:
            return False
        running = self._store.add(self._running_key, 1)
        if self._holder_key:
            self._store.add(self._holder_key, 1)
        if running > self.size:  # another engine was faster
            self.release()
            return False
        self._store.add(self._started_key, 1)
        return True

    def _seconds_since_a_start(self) -> float:
        started = self._store.add(self._started_key, 0)
        if started != self._started:
            self._started = started
            self._started_seen_at = time.monotonic()
        return time.monotonic() - self._started_seen_at
