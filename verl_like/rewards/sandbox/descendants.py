"""The processes below this one: what they use, and ending them. It must have called `jail.adopt_orphans`."""

import contextlib
import os
import signal
import time
from collections import defaultdict
from dataclasses import dataclass

KILL_SECONDS = 2.0
# Places in /proc/PID/stat, counted from the field after the process's name.
PARENT = 1
CPU_TICKS = slice(11, 15)  # its own, and those of the children that it has waited for
THREADS = 17
RESIDENT_PAGES = 21


@dataclass(frozen=True)
class Usage:
    pid: int
    cpu_seconds: float
    memory_bytes: int
    threads: int


def descendants() -> list[Usage]:
    by_parent = defaultdict(list)
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            usage = Usage(
                pid=int(name),
                cpu_seconds=sum(map(int, fields[CPU_TICKS])) / os.sysconf("SC_CLK_TCK"),
                memory_bytes=int(fields[RESIDENT_PAGES]) * os.sysconf("SC_PAGE_SIZE"),
                threads=int(fields[THREADS]),
            )
            by_parent[int(fields[PARENT])].append(usage)
    found = by_parent.pop(os.getpid(), [])
    for usage in found:  # the list grows meanwhile
        found += by_parent.pop(usage.pid, [])
    return found


def reap() -> dict[int, int]:
    """The exit codes of the children that have ended."""
    exit_codes = {}
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            exit_codes[pid] = os.waitstatus_to_exitcode(status)
    return exit_codes


def kill_descendants() -> bool:
    """Returns whether all are gone."""
    deadline = time.monotonic() + KILL_SECONDS
    while _has_children():
        if time.monotonic() > deadline:
            return False
        for usage in descendants():
            with contextlib.suppress(ProcessLookupError):
                os.kill(usage.pid, signal.SIGKILL)
        time.sleep(0.001)
        reap()
    return True


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
