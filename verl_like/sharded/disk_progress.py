"""Signs of life from a slow disk. A rank ticks only while bytes move, so a disk that hangs is still a stall."""

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystem

Tick = Callable[[], None]
PIECE_BYTES = 256 * 2**20
POLL_SECONDS = 0.5


class TickingFile(io.FileIO):
    """Moves at most one piece in a call, and ticks after each call."""

    def __init__(self, path: str | os.PathLike[str], mode: str, tick: Tick) -> None:
        super().__init__(path, mode)
        self._tick = tick
        self._unsynced_bytes = 0

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(memoryview(buffer)[:PIECE_BYTES])
        self._tick()
        return count

    def write(self, data: Any) -> int:
        count = super().write(memoryview(data)[:PIECE_BYTES])
        self._unsynced_bytes += count
        if self._unsynced_bytes >= PIECE_BYTES:  # one fsync at the end would wait for the whole file in silence
            os.fsync(self.fileno())
            self._unsynced_bytes = 0
        self._tick()
        return count


class TickingFileSystem(FileSystem):
    """For the readers and writers of torch.distributed.checkpoint."""

    def __init__(self, tick: Tick) -> None:
        self._tick = tick

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        buffered = io.BufferedWriter if mode == "wb" else io.BufferedReader
        with buffered(TickingFile(path, mode, self._tick)) as stream:
            yield stream


@contextmanager
def ticking_while_written(folder: Path, tick: Tick) -> Iterator[None]:
    """For libraries that open their files themselves: tick whenever a file under `folder` has changed."""
    done = threading.Event()

    def watch() -> None:
        before: dict[Path, tuple[int, int]] = {}
        while not done.wait(POLL_SECONDS):
            now = _file_states(folder)
            if now != before:
                tick()
            before = now

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _file_states(folder: Path) -> dict[Path, tuple[int, int]]:
    """The size would not do: safetensors gives a file its full size before it writes."""
    states = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # it has just been renamed
            status = path.stat()
            states[path] = (status.st_blocks, status.st_mtime_ns)
    return states
