"""The memory limits that Linux's control groups put on this process."""

from collections.abc import Iterator
from pathlib import Path

MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def memory_limits() -> list[int]:
    """In bytes. The limit of every ancestor counts too: Slurm sets it on the job, some levels above a task."""
    texts = [path.read_text().strip() for path in _limit_files() if path.exists()]
    return [int(text) for text in texts if text != "max"]


def _limit_files() -> Iterator[Path]:
    if not MEMBERSHIPS.exists():  # macOS
        return
    for line in MEMBERSHIPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "":  # cgroup v2
            yield from _up_to_root(MOUNT, group, "memory.max")
        elif "memory" in controllers.split(","):  # cgroup v1
            yield from _up_to_root(MOUNT / controllers, group, "memory.limit_in_bytes")


def _up_to_root(root: Path, group: str, name: str) -> list[Path]:
    """A container may see only the root, which is then its own group."""
    own = Path(group.lstrip("/"))
    return [root / level / name for level in (own, *own.parents)]
