"""The program behind the local sandbox. It imports little, because each fork copies it.

It is three processes. The keeper builds the jail, and cleans up at the end. Its child, the supervisor, forks once for
each job and watches that fork. The fork leaves `serve`, and runs the job's code as Python would run a script.
"""

import atexit
import contextlib
import gc
import importlib
import io
import json
import linecache
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from types import ModuleType
from typing import Any, NoReturn

from verl_like.rewards.sandbox.descendants import descendants, kill_descendants, reap
from verl_like.rewards.sandbox.jail import OPEN_FILES, Jail, Limits, adopt_orphans

LOOK_SECONDS = 0.05
WALL_TIME_FACTOR = 3  # the time limit counts CPU seconds, so that a busy machine fails no right solution
SCRIPT = "program.py"
# Many programs import these.
PRELOADED = ("ast", "bisect", "copy", "datetime", "decimal", "fractions", "heapq", "statistics", "string", "typing")


def start(channel: socket.socket, isolation: str, parent_folder: str, limits: Limits) -> Jail:
    """Returns in the supervisor."""
    folder = tempfile.mkdtemp(prefix="sandbox_", dir=parent_folder)
    try:
        jail = Jail(isolation, folder, limits)
        adopt_orphans()
        supervisor = os.fork()
    except OSError as error:
        os.rmdir(folder)
        _refuse(channel, error)
    if supervisor:
        _keep(channel, supervisor, folder, is_mounted_on=isolation == "full")
    try:
        adopt_orphans()
        jail.furnish()
    except OSError as error:
        _refuse(channel, error)
    _send(channel, {"refusal": None})
    return jail


def serve(channel: socket.socket, jail: Jail, limits: Limits) -> str:
    """Returns only in a fork, with the code to run. The supervisor ends when the channel is closed."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    while True:
        _, files, _, _ = socket.recv_fds(channel, 16, 4)
        if not files:
            os._exit(0)
        has_entered, entering = os.pipe()
        program = os.fork()
        if program == 0:
            channel.close()
            return _become_program(jail, files, entering)
        os.close(entering)
        if not os.read(has_entered, 1):  # that is no fault of the program, so it gets no result
            os._exit(1)
        report = _watch(channel, program, files[1:3], limits)
        report["is_clean"] = kill_descendants() and _is_empty(jail.scratch)
        for descriptor in (has_entered, *files):
            os.close(descriptor)
        _send(channel, report)


def run_as_script(code: str) -> NoReturn:
    sys.modules["__main__"] = ModuleType("__main__")
    sys.modules["__main__"].__file__ = SCRIPT
    sys.argv = [SCRIPT]
    linecache.cache[SCRIPT] = (len(code), None, code.splitlines(keepends=True), SCRIPT)
    exit_code = 0
    try:
        exec(compile(code, SCRIPT, "exec"), vars(sys.modules["__main__"]))
    except SystemExit as request:
        if isinstance(request.code, int | None):
            exit_code = request.code or 0
        else:
            print(request.code, file=sys.stderr)
            exit_code = 1
    except BaseException as error:
        assert error.__traceback__ is not None
        traceback.print_exception(error.with_traceback(error.__traceback__.tb_next))
        exit_code = 1
    _finish()
    os._exit(exit_code)


def _finish() -> None:
    """What a script can notice of Python's own ending, which would take longer than most tests do."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _flush(sys.stdout, *(value for value in vars(sys.modules["__main__"]).values() if isinstance(value, io.IOBase)))
    sys.stdout = sys.__stdout__
    del sys.modules["__main__"]
    gc.collect()  # the script's objects may have finalizers
    _flush(sys.stdout, sys.stderr)


def _flush(*streams: Any) -> None:
    for stream in streams:
        with contextlib.suppress(AttributeError, ValueError):  # the script has replaced or closed it
            stream.flush()


def _keep(channel: socket.socket, supervisor: int, folder: str, is_mounted_on: bool) -> NoReturn:
    channel.close()
    os.waitpid(supervisor, 0)
    kill_descendants()
    if is_mounted_on:  # nothing was written into the folder itself
        os.rmdir(folder)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _become_program(jail: Jail, files: list[int], entering: int) -> str:
    *streams, code_file = files
    with open(code_file, encoding="utf-8") as file:
        code = file.read()
    os.setsid()
    jail.enter()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.write(entering, b"!")
    os.closerange(3, OPEN_FILES)
    return code


def _watch(channel: socket.socket, program: int, outputs: list[int], limits: Limits) -> dict[str, Any]:
    """Until the program ends or exceeds a limit."""
    started = time.monotonic()
    next_look = started + LOOK_SECONDS
    while True:
        signal.sigtimedwait([signal.SIGCHLD], LOOK_SECONDS)
        exit_code = reap().get(program)
        exceeded = None
        if any(os.fstat(output).st_size > limits.output_bytes for output in outputs):
            exceeded = "output"
        elif exit_code is None and time.monotonic() > next_look:
            if select.select([channel], [], [], 0)[0]:  # nobody waits for the result any more
                os._exit(0)
            exceeded = _exceeded(limits, time.monotonic() - started)
            next_look = time.monotonic() + LOOK_SECONDS
        if exceeded or exit_code is not None:
            return {"exit_code": exit_code, "exceeded": exceeded}


def _exceeded(limits: Limits, wall_seconds: float) -> str | None:
    """The kernel limits each process. These limits are on all of a program's processes together."""
    processes = descendants()
    if sum(process.threads for process in processes) > limits.processes:
        return "processes"
    if sum(process.memory_bytes for process in processes) > limits.memory_bytes:
        return "memory"
    cpu_seconds = sum(process.cpu_seconds for process in processes)
    if cpu_seconds > limits.seconds or wall_seconds > WALL_TIME_FACTOR * limits.seconds:
        return "time"
    return None


def _is_empty(folder: str) -> bool:
    try:
        return not os.listdir(folder) and os.stat(folder).st_mode & 0o777 == 0o700
    except OSError:
        return False


def _refuse(channel: socket.socket, error: OSError) -> NoReturn:
    _send(channel, {"refusal": str(error)})
    os._exit(1)


def _send(channel: socket.socket, message: dict[str, Any]) -> None:
    with contextlib.suppress(ConnectionError):
        channel.send(json.dumps(message).encode())


def main(descriptor: str, isolation: str, parent_folder: str, limits_text: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # at a pre-emption, there is still cleaning up to do
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, as it may be in our parent, no exit would show
    sys.set_int_max_str_digits(0)
    del os.environ["PYTHONPATH"]
    for name in PRELOADED:
        importlib.import_module(name)
    channel = socket.socket(fileno=int(descriptor))
    limits = Limits(**json.loads(limits_text))
    jail = start(channel, isolation, parent_folder, limits)
    gc.freeze()
    run_as_script(serve(channel, jail, limits))


if __name__ == "__main__":
    main(*sys.argv[1:])
