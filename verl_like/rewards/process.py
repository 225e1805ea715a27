"""A process that runs the reward function in its main thread, and can be killed with all that it started."""

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

from verl_like.config.reward import RewardConfig
from verl_like.errors import InputError
from verl_like.rewards.function import KEY, RewardFunction, Style, time_limit, timed_out
from verl_like.rewards.outcome import Attempt, Outcome
from verl_like.signals import leave_stopping_to_driver

LOAD_SECONDS = 300.0
GRACE_SECONDS = 2.0  # lets coroutines report their own timeouts


class ScoringProcess:
    def __init__(self, config: RewardConfig, environment: dict[str, str]) -> None:
        self._config = config
        self._style: Style | None = None
        self._pipe, theirs = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()
        self._pipe.send(config.model_dump())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ready(self) -> Style:
        """Wait until the function is loaded."""
        if self._style is None:
            try:
                answer = self._receive(max(LOAD_SECONDS, self._config.timeout))
            except (TimeoutError, EOFError, OSError):
                self.kill()
                raise InputError(f"{KEY}: the process that loaded the file hung or died.") from None
            if isinstance(answer, InputError):
                raise answer
            self._style = answer
        return self._style

    def score(self, attempts: list[Attempt]) -> list[Outcome]:
        """After a timeout or a crash this process is dead."""
        style = self.ready()
        key, seconds = time_limit(self._config, style)
        grace = GRACE_SECONDS if style == "concurrent" else 0
        try:
            self._pipe.send(attempts)
            return self._receive(seconds + grace)
        except TimeoutError:
            self.kill()
            return [timed_out(key, seconds)] * len(attempts)
        except (EOFError, OSError):
            self.kill()
            died = Outcome(failure="error", detail=f"its process died (code {self._process.returncode})")
            return [died] * len(attempts)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _receive(self, seconds: float) -> Any:
        if not self._pipe.poll(seconds):
            raise TimeoutError
        return self._pipe.recv()


def _serve(pipe: Connection) -> None:
    leave_stopping_to_driver()
    config = RewardConfig.model_validate(pipe.recv())
    try:
        function = RewardFunction(config)
    except InputError as error:
        pipe.send(error)
        return
    pipe.send(function.style)
    _, seconds = time_limit(config, function.style)
    while True:
        attempts = pipe.recv()
        # Should the driver be killed, a function that spins must still end.
        faulthandler.dump_traceback_later(seconds + 5 * GRACE_SECONDS, exit=True)
        outcomes = function(attempts)
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        pipe.send(outcomes)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
