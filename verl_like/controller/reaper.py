"""A small process that kills others when the driver ends, even by SIGKILL."""

import contextlib
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator

import psutil


@contextlib.contextmanager
def reaping(pids: Iterable[int]) -> Iterator[None]:
    """These processes end with this block, or with this process."""
    # Run by its path, this file starts without importing the package, and torch with it.
    command = [sys.executable, "-P", __file__, *map(str, pids)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _reap(pids: Iterable[int]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # after a pre-emption, SIGKILL may follow
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))  # psutil will notice if another process reuses the pid
    sys.stdin.read()  # returns when the driver's end of the pipe closes
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _reap(map(int, sys.argv[1:]))
