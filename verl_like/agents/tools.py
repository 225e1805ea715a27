"""Tools: classes that a YAML file lists, and plain functions."""

import inspect
import json
import uuid
from collections.abc import Callable
from typing import Any

from verl_like.agents.guard import BadCall
from verl_like.agents.listing import building, entries
from verl_like.agents.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl_like.config.agents import MultiTurnConfig
from verl_like.errors import InputError
from verl_like.user_code import load_module, load_named

KEY = "actor_rollout_ref.rollout.multi_turn"


class BaseTool:
    """Each call of the model is one `create`, `execute` and `release`. Calls may run at once, in several threads."""

    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None = None) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("it has no tool_schema")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **keywords: Any) -> tuple[str, ToolResponse]:
        return instance_id or uuid.uuid4().hex, ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **keywords: Any) -> Any:
        """The reply, a reward for this step, and metrics."""
        raise NotImplementedError

    async def calc_reward(self, instance_id: str, **keywords: Any) -> float:
        """For users' own loops; the built-in one does not call it."""
        return 0.0

    async def release(self, instance_id: str, **keywords: Any) -> None:
        """Also after `execute` has failed."""


def function_tool(target: Any = None, *, name: str | None = None, schema: dict[str, Any] | None = None) -> Any:
    """Mark a function as a tool. Its schema comes from its type hints and its Google-style docstring."""
    if not callable(target):
        return lambda function: function_tool(function, name=target or name, schema=schema)
    target.as_tool = {"name": name, "schema": schema}
    return target


class _FunctionTool(BaseTool):
    def __init__(self, function: Callable[..., Any], name: str | None, schema: dict[str, Any] | None) -> None:
        from transformers.utils import get_json_schema

        described = OpenAIFunctionToolSchema.model_validate(schema or get_json_schema(function))
        described.function.name = name or described.function.name
        super().__init__({}, described)
        self._function = function

    async def execute(self, instance_id: str, parameters: dict[str, Any], **keywords: Any) -> Any:
        try:
            inspect.signature(self._function).bind(**parameters)
        except TypeError as error:
            raise BadCall(error) from None
        return await resolved(self._function(**parameters))


def load_tools(config: MultiTurnConfig) -> dict[str, BaseTool]:
    tools: list[BaseTool] = []
    for place, entry in entries(config.tool_config_path, f"{KEY}.tool_config_path", "tools", "class_name"):
        with building(place):
            own, schema = entry.get("config") or {}, entry.get("tool_schema")
            if own.get("type", "native") != "native":
                raise InputError(f"{place}: tools of type {own['type']} are not supported; wrap it in a tool class.")
            described = OpenAIFunctionToolSchema.model_validate(schema) if schema else None
            tools.append(load_named(entry["class_name"], place)(config=own, tool_schema=described))
    if path := config.function_tool_path:
        key = f"{KEY}.function_tool_path"
        functions = [item for item in vars(load_module(path, key)).values() if inspect.isfunction(item)]
        marked: list[Any] = [function for function in functions if hasattr(function, "as_tool")]
        if not marked:
            raise InputError(f"{key}: {path} has no function that is marked with function_tool.")
        for function in marked:
            with building(f"{key}: {function.__name__}"):
                tools.append(_FunctionTool(function, **function.as_tool))
    names = [tool.name for tool in tools]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{KEY}: two tools are named {repeated[0]}.")
    return dict(zip(names, tools, strict=True))


async def resolved(returned: Any) -> Any:
    return await returned if inspect.isawaitable(returned) else returned


async def use(tool: BaseTool, parameters: dict[str, Any], given: dict[str, Any]) -> tuple[str, float | None]:
    """One call: its reply and its reward. `given` is the row's entry of `tools_kwargs`."""
    assert tool.tool_schema is not None
    if missing := [name for name in tool.tool_schema.function.parameters.required if name not in parameters]:
        raise BadCall(f"the argument {missing[0]!r} is missing")
    # Newer tools take the row's values as one argument, and older ones each by its name.
    wanted, own = inspect.signature(tool.create).parameters, given.get("create_kwargs") or {}
    keywords = {name: value for name, value in own.items() if name in wanted}
    if "create_kwargs" in wanted or any(each.kind is each.VAR_KEYWORD for each in wanted.values()):
        keywords["create_kwargs"] = own
    created = await resolved(tool.create(uuid.uuid4().hex, **keywords))
    instance = created[0] if isinstance(created, tuple) else created
    try:
        returned = await resolved(tool.execute(instance, parameters, **given.get("execute_kwargs") or {}))
    finally:
        await resolved(tool.release(instance, **given.get("release_kwargs") or {}))
    reply, reward, *_ = (*returned, None) if isinstance(returned, tuple) else (returned, None)
    if isinstance(reply, ToolResponse):
        if reply.image or reply.video:
            raise InputError(f"The tool {tool.name} replied with an image or a video. Only text is supported.")
        reply = reply.text or ""
    text = reply if isinstance(reply, str) else json.dumps(reply, ensure_ascii=False, default=str)
    return text, None if reward is None else float(reward)
