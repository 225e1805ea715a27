"""What the kernel keeps from a local program: namespaces, a root folder of its own, privileges and resources."""

import contextlib
import ctypes
import errno
import os
import re
import resource
import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

NEW_MOUNTS = 0x00020000
NEW_IPC = 0x08000000
NEW_USERS = 0x10000000
NEW_PROCESSES = 0x20000000
NEW_NETWORK = 0x40000000
MOUNT_AGAIN = 0x20
MOUNT_BIND = 0x1000
MOUNT_RECURSIVELY = 0x4000
MOUNT_PRIVATE = 0x40000
SET_DUMPABLE = 4
SET_SECCOMP = 22
SET_CHILD_SUBREAPER = 36
SET_NO_NEW_PRIVILEGES = 38
CAPABILITIES_VERSION = 0x20080522
# By machine: the kernel's name for it, and the number of the system call `socket`.
SOCKET_CALLS = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
IO_URING_SETUP = 425  # it can open sockets too, and any number from X32_CALLS on is another name for a call
X32_CALLS = 0x40000000

SHOWN = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", sys.base_prefix, sys.prefix)
DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
SCRATCH = "/scratch"
LINKS = {
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/shm": SCRATCH,
    "/tmp": SCRATCH,
}
FIRST_UNUSED_ID = 2_000_000_000  # no account has a user id this high
OPEN_FILES = 128
COUNTS_BY_NAMESPACE = (5, 14)  # from this Linux on, RLIMIT_NPROC counts only a user namespace's own processes

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_bytes: int
    output_bytes: int
    processes: int


class Jail:
    """`folder` is an empty one. Raises OSError if the kernel refuses this level of isolation."""

    def __init__(self, isolation: str, folder: str, limits: Limits) -> None:
        self.scratch = folder  # the only place for a program's files
        self._isolation = isolation
        self._limits = limits
        self._user: int | None = FIRST_UNUSED_ID + os.getpid()  # None: programs keep ours
        self._has_own_users = False
        with contextlib.suppress(OSError):  # when memory runs out, the trainer must not be the one that is killed
            Path("/proc/self/oom_score_adj").write_text("1000")
        if isolation == "full":
            self._unshare(NEW_IPC | NEW_PROCESSES | NEW_NETWORK)

    def furnish(self) -> None:
        """In a child of the process that built the jail: only children are in its namespace of processes."""
        _call("prctl", SET_DUMPABLE, 0, 0, 0, 0)
        if self._isolation == "full":
            self._change_root(Path(self.scratch))
            self.scratch = SCRATCH
        elif self._isolation == "network":
            _forbid_sockets()
        if self._can_change_user():
            os.chown(self.scratch, self._user or 0, -1)
        else:
            self._user = None
        os.chdir(self.scratch)
        os.environ.update(HOME=self.scratch, TMPDIR=self.scratch)

    def enter(self) -> None:
        """In the process that is about to become the program."""
        limits = self._limits
        _set_limit(resource.RLIMIT_AS, limits.memory_bytes)
        _set_limit(resource.RLIMIT_FSIZE, limits.output_bytes + 1)
        _set_limit(resource.RLIMIT_NOFILE, OPEN_FILES)
        _set_limit(resource.RLIMIT_CORE, 0)
        if self._user or (self._has_own_users and _linux_version() >= COUNTS_BY_NAMESPACE):
            _set_limit(resource.RLIMIT_NPROC, limits.processes + 3)  # the supervisor then sees that there are too many
        if self._user:
            _become(self._user)
        no_capabilities = (ctypes.c_uint32 * 6)()
        _call("capset", (ctypes.c_uint32 * 2)(CAPABILITIES_VERSION, 0), no_capabilities)
        _call("prctl", SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)

    def _unshare(self, namespaces: int) -> None:
        """Without root's privileges, that takes a user namespace too."""
        user = os.getuid()
        group = os.getgid()
        try:
            _call("unshare", namespaces)
        except PermissionError:
            _call("unshare", namespaces | NEW_USERS)
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
            self._has_own_users = True

    def _change_root(self, root: Path) -> None:
        """To one with the system's and Python's files, which cannot be changed, and with nothing else."""
        os.umask(0o022)
        _call("unshare", NEW_MOUNTS)  # not in the parent, whose removing of `root` must never reach what is shown here
        _mount(None, Path("/"), None, MOUNT_RECURSIVELY | MOUNT_PRIVATE)  # first, so that no mount shows outside
        _mount("tmpfs", root, "tmpfs", 0, "mode=755")
        for path in (*SHOWN, *DEVICES):
            _show(Path(path), root / path.lstrip("/"))
        (root / "proc").mkdir()
        _mount("proc", root / "proc", "proc", os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        scratch = root / SCRATCH.lstrip("/")
        scratch.mkdir()
        _mount("tmpfs", scratch, "tmpfs", 0, f"mode=700,size={4 * self._limits.output_bytes},nr_inodes=4096")
        for link, target in LINKS.items():
            if not (root / link.lstrip("/")).exists():
                (root / link.lstrip("/")).symlink_to(target)
        _mount(None, root, None, MOUNT_AGAIN | MOUNT_BIND | os.ST_RDONLY)
        os.chroot(root)

    def _can_change_user(self) -> bool:
        """Only root can, and the new user must be able to read Python's files."""
        if os.fork() == 0:
            try:
                _become(self._user or 0)
                can_read = all(os.access(path, os.R_OK) for path in (os.__file__, sys.prefix))
                os._exit(0 if can_read and os.access(os.path.dirname(self.scratch), os.X_OK) else 1)
            finally:
                os._exit(1)
        return os.wait()[1] == 0


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes this process's child, so none can slip away."""
    _call("prctl", SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _forbid_sockets() -> None:
    """A seccomp filter needs no privilege, so it also works in a container that allows no namespaces."""
    if os.uname().machine not in SOCKET_CALLS:
        raise OSError("there is no filter for this kind of machine")
    machine, socket_call = SOCKET_CALLS[os.uname().machine]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    instructions = [  # each with how many to skip if it holds, and if it does not
        (load, 0, 0, 4),  # the machine
        (if_equal, 0, 5, machine),
        (load, 0, 0, 0),  # the call's number
        (if_at_least, 3, 0, X32_CALLS),
        (if_equal, 2, 0, socket_call),
        (if_equal, 1, 0, IO_URING_SETUP),
        (answer, 0, 0, 0x7FFF0000),  # allow
        (answer, 0, 0, 0x00050000 | errno.EACCES),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *entry) for entry in instructions))
    _call("prctl", SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("prctl", SET_SECCOMP, 2, struct.pack("HP", len(instructions), ctypes.addressof(program)), 0, 0)


def _become(user: int) -> None:
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def _show(source: Path, target: Path) -> None:
    if not source.exists() or target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        target.mkdir()
    else:
        target.touch()
    _mount(str(source), target, None, MOUNT_BIND | MOUNT_RECURSIVELY)
    locked = os.statvfs(source).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _mount(None, target, None, MOUNT_AGAIN | MOUNT_BIND | os.ST_RDONLY | locked)


def _mount(source: str | None, target: Path, kind: str | None, flags: int, options: str | None = None) -> None:
    """The `os.ST_*` flags have the values of their `MS_*` namesakes."""
    source_name, kind_name, option_text = (text and os.fsencode(text) for text in (source, kind, options))
    _call("mount", source_name, os.fsencode(target), kind_name, flags, option_text)


def _set_limit(kind: int, value: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    if ceiling != resource.RLIM_INFINITY:
        value = min(value, ceiling)
    resource.setrlimit(kind, (value, value))


def _linux_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _call(name: str, *arguments: Any) -> None:
    words = [ctypes.c_ulong(argument) if isinstance(argument, int) else argument for argument in arguments]
    if getattr(_libc, name)(*words) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
