"""One call of a tool, in whichever of verl's eras the tool was written."""

import inspect
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from verl_like.agents.agent_data import AgentData
from verl_like.agents.guard import BadCall
from verl_like.agents.reply_images import ReplyImage
from verl_like.agents.schemas import ToolResponse
from verl_like.agents.tools import BaseTool, resolved
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError

CONTENT_TYPES = ("text", "image", "image_url", "video")


@dataclass(frozen=True)
class ToolReply:
    tool: str  # empty if the call named none that exists
    text: str
    reward: float | None
    images: tuple[ReplyImage, ...] = ()


async def call_tool(tool: BaseTool, arguments: dict[str, Any], data: AgentData, tokenizer: Tokenizer) -> ToolReply:
    assert tool.tool_schema is not None
    for name in tool.tool_schema.function.parameters.required:
        if name not in arguments:
            raise BadCall(f"the argument {name!r} is missing")
    from_row = data.tools_kwargs.get(tool.name) or {}
    execute_kwargs = dict(from_row.get("execute_kwargs") or {})
    if _takes(tool.execute, "agent_data"):
        execute_kwargs["agent_data"] = data
    instance = await _create(tool, from_row.get("create_kwargs") or {})
    try:
        returned = await resolved(tool.execute(instance, arguments, **execute_kwargs))
    finally:
        await resolved(tool.release(instance, **from_row.get("release_kwargs") or {}))
    if not isinstance(returned, tuple):
        returned = (returned,)
    has_reward = len(returned) > 1 and returned[1] is not None
    response = _response_of(returned[0])
    if response.video:
        raise InputError(f"The tool {tool.name} replied with a video. Only text and images are supported.")
    images = tuple(ReplyImage.of(image, tokenizer) for image in response.image or ())
    return ToolReply(tool.name, response.text or "", float(returned[1]) if has_reward else None, images)


async def _create(tool: BaseTool, create_kwargs: dict[str, Any]) -> Any:
    """Newer tools take the row's values as one argument. Older ones take each by its name, after an instance id."""
    parameters = inspect.signature(tool.create).parameters
    keywords = {name: value for name, value in create_kwargs.items() if name in parameters}
    if _takes(tool.create, "create_kwargs"):
        keywords["create_kwargs"] = create_kwargs
    first = next(iter(parameters.values()), None)
    takes_id = first is not None and first.kind < first.KEYWORD_ONLY and first.name not in keywords
    positional = [uuid.uuid4().hex] if takes_id else []
    created = await resolved(tool.create(*positional, **keywords))
    return created[0] if isinstance(created, tuple) else created


def _takes(method: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(method).parameters
    return keyword in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _response_of(reply: Any) -> ToolResponse:
    if isinstance(reply, ToolResponse):
        return reply
    if isinstance(reply, list) and reply and all(map(_is_content_part, reply)):  # as in TRL
        return ToolResponse(
            text="".join(str(part["text"]) for part in reply if "text" in part),
            image=[part[part["type"]] for part in reply if part["type"] in ("image", "image_url")],
            video=[part["video"] for part in reply if "video" in part],
        )
    if isinstance(reply, dict | list):
        return ToolResponse(text=json.dumps(reply, ensure_ascii=False, default=str))
    if hasattr(reply, "getpixel"):  # a PIL image
        return ToolResponse(image=[reply])
    return ToolResponse(text=str(reply))


def _is_content_part(value: Any) -> bool:
    """Such as `{"type": "text", "text": ...}`."""
    if not isinstance(value, dict) or value.get("type") not in CONTENT_TYPES:
        return False
    return value.keys() == {"type", value["type"]}
