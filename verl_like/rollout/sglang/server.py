"""One SGLang server: its process, and HTTP to it."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

from verl_like.errors import WorkerError, printable
from verl_like.rollout.sglang.arguments import server_environment

HOST = "127.0.0.1"
LAUNCHER = Path(__file__).with_name("launcher.py")
START_POLL_SECONDS = 0.2
LOG_CHARACTERS = 3000  # that an error quotes


class SglangServer:
    """It listens on loopback, and answers only to a key that it shares with this object."""

    def __init__(self, python: str, arguments: dict[str, Any], vocabulary: int, gpus: list[str | None]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="sglang-"))  # only its owner can read it
        self._key = secrets.token_hex(16)
        with socket.create_server((HOST, 0)) as listener:
            self.port = listener.getsockname()[1]
        arguments = arguments | {"host": HOST, "port": self.port, "api_key": self._key}
        (self.folder / "settings.json").write_text(json.dumps({"arguments": arguments, "vocabulary": vocabulary}))
        self._log = self.folder / "server.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [python, str(LAUNCHER), str(self.folder)],
                env=server_environment(python, self.folder, gpus),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_ready(self, tick: Callable[[], None]) -> None:
        """It ticks when the server has written something, so that a start which hangs counts as a stall."""
        logged = 0
        while self.process.poll() is None:
            with contextlib.suppress(ConnectionError), self._request("GET", "/health") as response:
                if response.status == 200:
                    return
            if self._log.stat().st_size > logged:
                logged = self._log.stat().st_size
                tick()
            time.sleep(START_POLL_SECONDS)
        raise self.failure("it did not start")

    def post(self, route: str, body: dict[str, Any] | None = None) -> None:
        with self._answer(route, body or {}) as response:
            response.read()

    def events(self, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Those of a streamed reply, as they arrive."""
        with self._answer(route, body) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    yield json.loads(line.removeprefix(b"data: "))
        raise self.failure(f"its reply to {route} broke off")

    def failure(self, what: str) -> WorkerError:
        log = self._log.read_text(errors="replace")[-LOG_CHARACTERS:] if self._log.exists() else ""
        return WorkerError(printable(f"SGLang's server failed: {what}. The end of its output:\n{log}"))

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def _answer(self, route: str, body: dict[str, Any]) -> Iterator[HTTPResponse]:
        try:
            with self._request("POST", route, json.dumps(body)) as response:
                if response.status != 200:
                    raise self.failure(f"{route} gave {response.status}, {response.read(500).decode(errors='replace')}")
                yield response
        except (OSError, HTTPException) as error:
            raise self.failure(f"{route} gave {error!r}") from None

    @contextlib.contextmanager
    def _request(self, method: str, route: str, body: str | None = None) -> Iterator[HTTPResponse]:
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        with contextlib.closing(HTTPConnection(HOST, self.port)) as connection:
            connection.request(method, route, body, headers)
            yield connection.getresponse()
