"""Programs in local processes. Each is a fork of a supervisor, which takes far less time than starting Python."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

from verl_like.config.reward_services import SandboxConfig
from verl_like.cores import usable_cores
from verl_like.errors import excerpt
from verl_like.rewards.outcome import Outage, Unusable
from verl_like.rewards.sandbox.programs import Program, Result

log = logging.getLogger(__name__)

SUPERVISOR = "verl_like.rewards.sandbox.supervisor"
MEGABYTE = 2**20
MESSAGE_BYTES = 4096
MOST_TIMEOUTS = 3  # of one solution; its later tests are not run
ISOLATION_LEVELS = {"auto": ("full", "network", "none"), "required": ("full",), "none": ("none",)}
NOT_HIDDEN = {"network": "files and processes", "none": "files, processes and network"}
# Nothing of the trainer's environment, which may hold secrets.
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
    "PYTHONPATH": str(Path(__file__).parents[3]),
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "MALLOC_ARENA_MAX": "1",  # each further arena would take 64 MB of the address space
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class LocalSandbox:
    """It runs as many programs at once as there are cores. `key` is the setting that would name a server instead."""

    def __init__(self, config: SandboxConfig, key: str) -> None:
        self._config = config
        self._key = key
        self._places = asyncio.Semaphore(usable_cores())
        self._idle: list[_Supervisor] = []
        self.isolation: str | None = None  # the level that the kernel has allowed, once a program has run

    async def run(self, programs: list[Program]) -> list[Result]:
        results: list[Result] = []
        timeouts = 0
        async with self._places:
            for program in programs:
                result = await self._run(program) if timeouts < MOST_TIMEOUTS else Result(exceeded="time")
                if result.exceeded == "time":
                    timeouts += 1
                results.append(result)
        return results

    async def check(self) -> None:
        (result,) = await self.run([Program("import decimal; print(decimal.Decimal(6) * 7)")])
        await self.close()
        if not result.succeeded or result.stdout != "42\n":
            raise Unusable(f"a trivial program fails under the sandbox's limits: {excerpt(str(result), 500)}")
        if self._config.isolation == "auto" and self.isolation in NOT_HIDDEN:
            message = (
                "The kernel does not let the sandbox hide this machine's %s from the programs that the model writes. "
                "To keep them away, set %s (docs/code.md)."
            )
            log.warning(message, NOT_HIDDEN[self.isolation], self._key)

    async def close(self) -> None:
        """End the supervisors that are idle. They also end with this process."""
        while self._idle:
            self._idle.pop().close()

    async def _run(self, program: Program) -> Result:
        """It runs once more if somebody else may have killed it or its supervisor, as at a pre-emption."""
        with contextlib.suppress(Outage):
            result = await self._run_once(program)
            if result.exceeded or result.exit_code not in (-signal.SIGTERM, -signal.SIGKILL):
                return result
        return await self._run_once(program)

    async def _run_once(self, program: Program) -> Result:
        supervisor = None
        try:
            supervisor = self._idle.pop() if self._idle else await self._start_supervisor()
            return await supervisor.run(program)
        except OSError as error:
            raise Outage(f"the local sandbox has failed: {error}") from None
        finally:
            if supervisor and supervisor.is_reusable:
                self._idle.append(supervisor)
            elif supervisor:
                supervisor.close()

    async def _start_supervisor(self) -> "_Supervisor":
        if sys.platform != "linux":
            raise Unusable(f"the local sandbox needs Linux; set {self._key}")
        for level in [self.isolation] if self.isolation else ISOLATION_LEVELS[self._config.isolation]:
            supervisor = _Supervisor(self._config, level)
            refusal = (await supervisor.receive())["refusal"]
            if refusal is None:
                self.isolation = level
                return supervisor
            supervisor.close()
        raise Unusable(f"the kernel refuses the local sandbox its isolation ({refusal}); set {self._key}")


class _Supervisor:
    """Our end of one. Closing it kills whatever it is running."""

    def __init__(self, config: SandboxConfig, isolation: str) -> None:
        self.is_reusable = True
        self._output_bytes = int(config.max_output_mb * MEGABYTE)
        self._channel, their_channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        limits = {
            "seconds": config.run_timeout,
            "memory_bytes": config.memory_limit_mb * MEGABYTE,
            "output_bytes": self._output_bytes,
            "processes": config.max_processes,
        }
        arguments = [str(their_channel.fileno()), isolation, tempfile.gettempdir(), json.dumps(limits)]
        libraries = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        with their_channel:
            process = subprocess.Popen(
                [sys.executable, "-s", "-P", "-m", SUPERVISOR, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=ENVIRONMENT | libraries,
                pass_fds=[their_channel.fileno()],
                start_new_session=True,  # it must outlive a kill of our process group, to clean up
            )
        threading.Thread(target=process.wait, daemon=True).start()

    async def run(self, program: Program) -> Result:
        """The texts travel as files that the supervisor never reads, so no later program finds them in its memory."""
        self.is_reusable = False
        with _file(program.stdin) as stdin, _file() as stdout, _file() as stderr, _file(program.code) as code:
            socket.send_fds(self._channel, [b"run"], [file.fileno() for file in (stdin, stdout, stderr, code)])
            report = await self.receive()
            self.is_reusable = report["is_clean"]
            return Result(self._text_of(stdout), self._text_of(stderr), report["exit_code"], report["exceeded"])

    async def receive(self) -> dict[str, Any]:
        message = await asyncio.get_running_loop().sock_recv(self._channel, MESSAGE_BYTES)
        if not message:
            raise ConnectionError("its supervisor has died")
        return json.loads(message)

    def close(self) -> None:
        self._channel.close()

    def _text_of(self, file: IO[bytes]) -> str:
        size = min(os.fstat(file.fileno()).st_size, self._output_bytes)
        return os.pread(file.fileno(), size, 0).decode(errors="replace")


def _file(text: str = "") -> IO[bytes]:
    file = open(os.memfd_create("sandbox"), "w+b")  # noqa: SIM115
    file.write(text.encode(errors="replace"))
    file.seek(0)
    return file
