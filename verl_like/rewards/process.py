"""The driver's end of a scoring process, which can be killed with all that it started."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Pipe

from verl_like.config.reward import RewardConfig
from verl_like.errors import InputError
from verl_like.rewards.activity import Activity
from verl_like.rewards.outcome import Attempt, Outcome, TrainerState
from verl_like.rewards.resources import Resources
from verl_like.rewards.signature import Needs

SERVER = "verl_like.rewards.server"


@dataclass(frozen=True)
class Job:
    """One response, or one batch of them."""

    number: int
    attempts: list[Attempt]
    trainer_state: TrainerState


@dataclass(frozen=True)
class Reply:
    job: int
    outcomes: list[Outcome]


Message = Needs | InputError | Reply | None  # None: the process has closed its end


class ScoringProcess:
    """No method waits for the process, so one that hangs holds up no other. `deliver` is called from a thread."""

    def __init__(
        self,
        config: RewardConfig,
        resources: Resources,
        environment: dict[str, str],
        deliver: Callable[["ScoringProcess", Message], None],
    ) -> None:
        self.started_at = time.monotonic()
        self._deliver = deliver
        self._pipe, their_pipe = Pipe()
        import_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with their_pipe, tempfile.TemporaryFile() as activity_file:
            self.activity = Activity(activity_file.fileno())
            descriptors = [their_pipe.fileno(), activity_file.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-m", SERVER, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": import_path} | environment,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outbox.put(pickle.dumps((config, resources)))
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def send(self, job: Job) -> None:
        self._outbox.put(pickle.dumps(job))

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._outbox.put(None)

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            for data in iter(self._outbox.get, None):
                self._pipe.send_bytes(data)

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._deliver(self, self._pipe.recv())
        self._deliver(self, None)
