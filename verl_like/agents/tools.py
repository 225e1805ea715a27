"""Tools: classes that a YAML file lists, and plain functions."""

import inspect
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
        self.config = config
        self.tool_schema = tool_schema
        if tool_schema is None:
            self.tool_schema = self.get_openai_tool_schema()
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


def function_tool(target: Any = None, *, name: str | None = None, schema: Any = None) -> Any:
    """Mark a function as a tool. Its schema comes from its type hints and its Google-style docstring.

    It is used bare, or as `@function_tool("another_name")`.
    """
    if not callable(target):
        return lambda function: function_tool(function, name=target or name, schema=schema)
    target.as_tool = {"name": name, "schema": schema}
    return target


class _FunctionTool(BaseTool):
    def __init__(self, function: Callable[..., Any], name: str | None, schema: Any) -> None:
        from transformers.utils import get_json_schema

        tool_schema = OpenAIFunctionToolSchema.model_validate(schema or get_json_schema(function))
        tool_schema.function.name = name or tool_schema.function.name
        super().__init__({}, tool_schema)
        self._function = function

    async def execute(self, instance_id: str, parameters: dict[str, Any], **keywords: Any) -> Any:
        """As in verl, a function that gives no reward has a reward of 0."""
        try:
            inspect.signature(self._function).bind(**parameters)
        except TypeError as error:
            raise BadCall(error) from None
        returned = await resolved(self._function(**parameters))
        if not isinstance(returned, tuple):
            return returned, 0.0
        if not 1 <= len(returned) <= 3:
            raise TypeError(f"a tuple from a tool must be (reply, reward, metrics), and this has {len(returned)} items")
        has_reward = len(returned) > 1 and returned[1] is not None
        return returned[0], returned[1] if has_reward else 0.0


def load_tools(config: MultiTurnConfig) -> dict[str, BaseTool]:
    tools: dict[str, BaseTool] = {}
    for tool in [*_class_tools(config.tool_config_path), *_function_tools(config.function_tool_path)]:
        if tool.name in tools:
            raise InputError(f"{KEY}: two tools are named {tool.name}.")
        tools[tool.name] = tool
    return tools


def _class_tools(path: str | None) -> list[BaseTool]:
    tools = []
    for place, entry in entries(path, f"{KEY}.tool_config_path", "tools", "class_name"):
        with building(place):
            tool_config = entry.get("config") or {}
            tool_type = tool_config.get("type", "native")
            if tool_type != "native":
                raise InputError(f"{place}: tools of type {tool_type} are not supported; wrap it in a tool class.")
            schema = entry.get("tool_schema")
            tool_schema = OpenAIFunctionToolSchema.model_validate(schema) if schema else None
            tool_class = load_named(entry["class_name"], place)
            tools.append(tool_class(config=tool_config, tool_schema=tool_schema))
    return tools


def _function_tools(path: str | None) -> list[BaseTool]:
    if not path:
        return []
    key = f"{KEY}.function_tool_path"
    functions = []
    for value in vars(load_module(path, key)).values():
        is_marked = callable(value) and isinstance(getattr(value, "as_tool", None), dict)
        if is_marked and value not in functions:  # one function may have two names
            functions.append(value)
    if not functions:
        raise InputError(f"{key}: {path} has no function that is marked with function_tool.")
    tools: list[BaseTool] = []
    for function in functions:
        with building(f"{key}: {getattr(function, '__name__', function)}"):
            tools.append(_FunctionTool(function, **function.as_tool))
    return tools


async def resolved(returned: Any) -> Any:
    """Users' methods may be plain or async."""
    return await returned if inspect.isawaitable(returned) else returned
