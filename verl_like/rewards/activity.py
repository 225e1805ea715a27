"""What a scoring process is doing, in shared memory. The driver can read it after the process has hung or died."""

import mmap
import os
import time

_JOB, _SINCE = range(2)
_BYTES = 16


class Activity:
    def __init__(self, descriptor: int) -> None:
        """Both sides open the same temporary file."""
        os.ftruncate(descriptor, _BYTES)
        self._fields = memoryview(mmap.mmap(descriptor, _BYTES)).cast("d")

    def record(self, job: int) -> None:
        self._fields[_SINCE] = time.monotonic()
        self._fields[_JOB] = job

    @property
    def job(self) -> int:
        """The number of the job whose code is running."""
        return int(self._fields[_JOB])

    @property
    def seconds_unchanged(self) -> float:
        return time.monotonic() - self._fields[_SINCE]
