"""A tool and a user that tell the model whether its answer to a GSM8K problem is right."""

import uuid
from typing import Any

from verl_like.agents.interactions import BaseInteraction
from verl_like.agents.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl_like.agents.tools import BaseTool
from verl_like.errors import InputError
from verl_like.rewards.scorers import gsm8k

ANSWER = {"answer": {"type": "string", "description": "The final number."}}
FUNCTION = {
    "name": "calc_gsm8k_reward",
    "description": "Checks an answer to the problem. The reward is 1.0 if it is right, and 0.0 if not.",
    "parameters": {"type": "object", "properties": ANSWER, "required": ["answer"]},
}
NO_PROGRESS = -0.05


class Gsm8kTool(BaseTool):
    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None = None) -> None:
        super().__init__(config, tool_schema or OpenAIFunctionToolSchema.model_validate({"function": FUNCTION}))
        self._truths: dict[str, Any] = {}

    async def create(self, instance_id: str | None = None, ground_truth: Any = None, **keywords: Any) -> Any:
        if ground_truth is None:
            raise InputError(f"A row lacks extra_info.tools_kwargs.{self.name}.create_kwargs.ground_truth.")
        instance_id = instance_id or uuid.uuid4().hex
        self._truths[instance_id] = ground_truth
        return instance_id, ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **keywords: Any) -> Any:
        answer = str(parameters.get("answer", ""))
        score = gsm8k.compute_score(answer, self._truths[instance_id], method="flexible")
        step_reward = 0.0 if score else NO_PROGRESS
        return ToolResponse(text=f"The reward for {answer} is {score}."), step_reward, {}

    async def release(self, instance_id: str, **keywords: Any) -> None:
        del self._truths[instance_id]


class Gsm8kInteraction(BaseInteraction):
    async def generate_response(
        self, instance_id: str, messages: list[dict[str, Any]], ground_truth: Any = None, **keywords: Any
    ) -> tuple[bool, str, float | None, dict[str, Any]]:
        if ground_truth is None:
            raise InputError("A row lacks extra_info.interaction_kwargs.ground_truth.")
        score = gsm8k.compute_score(messages[-1]["content"], ground_truth)
        reply = "That is right." if score else "That is not right. Check your work, and answer again."
        ends = bool(score)
        return ends, reply, score, {}
