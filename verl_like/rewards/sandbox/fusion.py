"""A sandbox-fusion server, which takes one request for each program."""

import math
from typing import Any

from verl_like.config.reward_services import SandboxConfig
from verl_like.errors import excerpt
from verl_like.rewards.background import all_or_none
from verl_like.rewards.outcome import Unusable
from verl_like.rewards.remote import RemoteServer
from verl_like.rewards.sandbox.programs import Program, Result

COMPILE_SECONDS = 10
TRANSPORT_SECONDS = 10


class FusionSandbox:
    def __init__(self, config: SandboxConfig, patience: float, key: str) -> None:
        self._config = config
        self._key = key
        request_seconds = config.run_timeout + COMPILE_SECONDS + TRANSPORT_SECONDS
        self._server = RemoteServer(key, config.max_concurrent, request_seconds, patience)

    async def run(self, programs: list[Program]) -> list[Result]:
        return await all_or_none([self._run(program) for program in programs])

    async def check(self) -> None:
        result = await self._run(Program("print(6 * 7)"))
        if not result.succeeded or result.stdout.strip() != "42":
            raise Unusable(f"the server at {self._key} fails on print(6 * 7): {excerpt(str(result), 500)}")

    async def _run(self, program: Program) -> Result:
        body = {
            "code": program.code,
            "stdin": program.stdin,
            "language": "python",
            "compile_timeout": COMPILE_SECONDS,
            "run_timeout": math.ceil(self._config.run_timeout),
            "memory_limit_MB": self._config.memory_limit_mb,
            "files": {},
            "fetch_files": [],
        }
        assert self._config.url is not None
        return _result_of(await self._server.request(self._config.url, body, _result_of))


def _result_of(reply: Any) -> Result:
    """Raises for a reply that says nothing about the program, such as one with the status `SandboxError`."""
    if reply["status"] not in ("Success", "Failed"):
        raise ValueError(reply["status"])
    stage = dict(reply["run_result"] or reply["compile_result"])
    stdout = str(stage.get("stdout") or "")
    stderr = str(stage.get("stderr") or "")
    if stage["status"] == "TimeLimitExceeded":
        return Result(stdout, stderr, exceeded="time")
    if reply["status"] == "Success" and stage["status"] == "Finished":
        return Result(stdout, stderr, exit_code=0)
    return Result(stdout, stderr, exit_code=stage.get("return_code") or 1)
