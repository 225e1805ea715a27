"""A tool that runs Python, in the sandbox that also scores code."""

import logging
from typing import Any

from pydantic import ValidationError

from verl_like.agents.guard import BadCall
from verl_like.agents.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl_like.agents.tools import BaseTool
from verl_like.config.reward_services import SandboxConfig
from verl_like.cores import usable_cores
from verl_like.errors import InputError
from verl_like.rewards.background import from_background
from verl_like.rewards.sandbox.choice import check_sandbox, sandbox_of
from verl_like.rewards.sandbox.programs import Program
from verl_like.rewards.scorers.code import FENCE, code_in

log = logging.getLogger(__name__)

CODE = {"code": {"type": "string", "description": "A whole Python program. Print what you want to see."}}
FUNCTION = {
    "name": "code_interpreter",
    "description": "Runs a Python program, and returns what it prints. Nothing is kept from one call to the next.",
    "parameters": {"type": "object", "properties": CODE, "required": ["code"]},
}
# The keys of the tool's `config`, and the sandbox's setting that each one gives.
SETTINGS = {
    "sandbox_fusion_url": "url",
    "default_timeout": "run_timeout",
    **{name: name for name in ("memory_limit_mb", "max_processes", "max_output_mb", "isolation")},
}
KEYS_OF_EVERY_TOOL = ("type", "timeout", "max_concurrency", "shared_loop")
DEFAULT_SECONDS = 30
CALL_SECONDS_FACTOR = 10  # a call also waits for a free core, or is repeated after a server's failure
PROGRAMS_PER_CORE = 2


class PythonTool(BaseTool):
    """Building it shows that the sandbox works."""

    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None = None) -> None:
        settings = _settings_of(config)
        limits = {"timeout": CALL_SECONDS_FACTOR * settings.run_timeout}
        if not settings.url:
            limits["max_concurrency"] = PROGRAMS_PER_CORE * usable_cores()
        super().__init__(
            limits | config, tool_schema or OpenAIFunctionToolSchema.model_validate({"function": FUNCTION})
        )
        self.default_timeout = settings.run_timeout
        self._sandbox = sandbox_of(settings, self.config["timeout"], f"the sandbox_fusion_url of the tool {self.name}")
        check_sandbox(self._sandbox)
        others = sorted(config.keys() - {*SETTINGS, *KEYS_OF_EVERY_TOOL})
        if others:
            log.info("No effect on the tool %s, unless your own class reads them: %s.", self.name, ", ".join(others))

    async def execute(self, instance_id: str, parameters: dict[str, Any], **keywords: Any) -> Any:
        code = parameters.get("code")
        if not isinstance(code, str):
            raise BadCall("the argument `code` must be the text of a program")
        if code.lstrip().startswith(FENCE):
            code = code_in(code) or ""
        return ToolResponse(text=await self.run_code(code)), 0.0, {}

    async def run_code(self, code: str, stdin: str = "") -> str:
        """Its standard output, then its standard error, and then the limit that stopped it."""
        (result,) = await from_background(self._sandbox.run([Program(code, stdin)]))
        ending = f"\nThe program was stopped at its limit on {result.exceeded}." if result.exceeded else ""
        return result.stdout + result.stderr + ending


SandboxFusionTool = PythonTool  # its name in verl


def _settings_of(config: dict[str, Any]) -> SandboxConfig:
    given = {setting: config[key] for key, setting in SETTINGS.items() if config.get(key) is not None}
    try:
        return SandboxConfig.model_validate({"run_timeout": DEFAULT_SECONDS} | given)
    except ValidationError as error:
        problem = error.errors()[0]
        key = next(key for key, setting in SETTINGS.items() if setting == problem["loc"][0])
        raise InputError(f"The Python tool's config.{key}: {problem['msg']}.") from None
