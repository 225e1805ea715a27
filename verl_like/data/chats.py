"""The one reader of chats, for every kind of training and every type of file.

It takes the forms of transformers, of OpenAI's logs and fine-tuning files, of TRL's data sets and of ShareGPT. In what
it returns, a message has a `role` and a `content`, which is a string unless it holds an image. Reasoning is under
`reasoning_content`, and the arguments of `tool_calls` are objects.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from verl_like.data.embedded import chat_in, structure_in, why_undecodable
from verl_like.data.files import Record, is_null
from verl_like.data.template import Message, Messages
from verl_like.errors import InputError

COLUMNS = ("tools", "functions", "chat_template_kwargs", "system")  # those beside the messages that concern a chat

ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "ai": "assistant",
    "bot": "assistant",
    "tool": "tool",
    "function": "tool",
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
REASONING_PARTS = ("thinking", "reasoning")
IMAGE_PARTS = ("image", "image_url", "input_image")
MAY_BE_NULL = ("default", "const", "enum")  # in a tool's schema


@dataclass(frozen=True)
class Chat:
    messages: Messages
    tools: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # for the template, such as `enable_thinking`

    @property
    def template_arguments(self) -> dict[str, Any]:
        return self.options | {"tools": self.tools} if self.tools else self.options


def read_chat(record: Record, column: str, tools_column: str = "tools") -> Chat:
    messages = read_messages(record, column)
    return chat_of(record, messages, tools_column, structure_in(record.columns[column]))


def chat_of(record: Record, messages: Messages, tools_column: str = "tools", request: Any = None) -> Chat:
    """These messages, with the row's tools and options. A logged `request` has its tools beside its messages."""
    tools = _read_tools(record, record.columns, tools_column)
    if not tools and isinstance(request, dict):
        tools = _read_tools(record, request, "tools")
    given = record.mapping("chat_template_kwargs")
    options = {name: value for name, value in given.items() if value is not None}
    return Chat(messages, tools, options)


def read_messages(record: Record, column: str) -> Messages:
    try:
        items = _listed(chat_in(record.columns.get(column)))
    except InputError as error:
        raise record.error(f"the column {column!r} {error}") from None
    messages: Messages = []
    for number, item in enumerate(items, 1):
        try:
            item = structure_in(item)
            if isinstance(item, dict) and "role" not in item and "type" in item:
                _add_response_item(messages, item)
            else:
                _add_message(messages, _message(item))
        except InputError as error:
            raise record.error(f"message {number} of the column {column!r} {error}") from None
    return messages


def holds_messages(cell: Any) -> bool:
    """For a column that may also hold a text."""
    try:
        return isinstance(chat_in(cell), list | dict)
    except InputError:  # reading it will name the cause
        return True


def rendered_text(record: Record, messages: Messages) -> str:
    """The prompt of a row to which the chat template has been applied already."""
    if len(messages) != 1 or not isinstance(messages[0]["content"], str):
        raise record.error("data.rendered_prompts=true needs a prompt that is one message, with a text as its content.")
    return messages[0]["content"]


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def _listed(value: Any) -> list[Any]:
    if isinstance(value, dict):
        if "messages" in value:  # a logged request
            return _listed(chat_in(value["messages"]))
        choices = value.get("choices")
        if choices and isinstance(choices, list) and isinstance(choices[0], dict):  # a logged response
            return [choices[0].get("message")]
        if "role" in value or "from" in value:
            return [value]
    if not isinstance(value, list | tuple) or not value:
        raise InputError(f"must be a list of messages, not {value!r:.60}.")
    return list(value)


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise InputError("has no role.")
    message = {key: value for key, value in item.items() if not is_null(value)}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message)
    role = message.get("role")
    if not isinstance(role, str) or not role.strip():
        raise InputError("has no role.")
    # Templates compare the usual roles as they are, and drop or misprint an `Assistant`.
    message["role"] = ROLES.get(role.strip().lower(), role)
    _read_calls(message)
    _read_content(message)
    return message


def _from_sharegpt(message: Message) -> Message:
    speaker = message.pop("from")
    value = message.pop("value", None)
    if speaker == "function_call":
        return message | {"role": "assistant", "tool_calls": value}
    role = "tool" if speaker == "observation" else speaker
    return {"role": role, "content": value} | message


def _read_calls(message: Message) -> None:
    """Leaves no empty `tool_calls`: to some templates, a message that has the key is a call."""
    calls = structure_in(message.pop("tool_calls", None))
    older_call = structure_in(message.pop("function_call", None))
    if not calls and older_call:
        calls = [{"type": "function", "function": older_call}]
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(item: Any) -> dict[str, Any]:
    item = structure_in(item)
    call = {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    function = structure_in(call.get("function", call))
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"has a tool call without a name: {item!r:.60}.")
    arguments = structure_in(function.get("arguments") or function.get("parameters") or {})
    if "function" in call:
        return call | {"function": function | {"arguments": arguments}}
    return call | {"arguments": arguments}


def _read_content(message: Message) -> None:
    reasonings = [message.pop(key) for key in REASONING_KEYS if key in message]
    reasoning = next(filter(None, reasonings), "")
    if not isinstance(reasoning, str):
        reasoning = "".join(part.get("text", "") for part in _parts(reasoning))
    content = message.get("content")
    if not content and message.get("refusal"):
        content = message["refusal"]

    if message["role"] == "tool" and content is not None and not _is_text_or_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)  # a tool may return any value
    elif isinstance(content, list | tuple | dict):
        parts = _parts(content)
        reasoning += "".join(part["text"] for part in parts if part["type"] == "reasoning")
        parts = [part for part in parts if part["type"] != "reasoning"]
        content = parts if any(map(is_image, parts)) else "".join(part["text"] for part in parts)
    elif content is None and (reasoning or "tool_calls" in message):
        content = ""
    elif not isinstance(content, str):
        raise InputError("has no text as its content.")

    message["content"] = content
    if reasoning:
        message["reasoning_content"] = reasoning
        message["thinking"] = reasoning  # where gpt-oss looks for it


def _is_text_or_parts(content: Any) -> bool:
    if not isinstance(content, list) or not content:
        return isinstance(content, str)
    return all(is_image(part) or (isinstance(part, dict) and part.get("type") in TEXT_PARTS) for part in content)


def _parts(content: Any) -> list[dict[str, Any]]:
    """Each is an image, or has the type `text` or `reasoning` and a `text`."""
    return [_part(item) for item in (content if isinstance(content, list | tuple) else [content])]


def _part(item: Any) -> dict[str, Any]:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if not isinstance(item, dict):
        raise InputError(f"has a part that is no text: {item!r:.60}.")
    kind = item.get("type") or ("image" if item.get("image") else "text")
    if kind in IMAGE_PARTS:
        return item | {"type": kind}
    if kind not in TEXT_PARTS + REASONING_PARTS:
        raise InputError(f"has a part of the type {kind!r:.40}. Only text, reasoning and images are supported.")
    text = item.get(kind) if item.get("text") is None else item["text"]
    if isinstance(text, list):  # Mistral's reasoning has parts of its own
        text = "".join(part.get("text", "") for part in _parts(text))
    if not isinstance(text, str):
        raise InputError(f"has a part without a text: {item!r:.60}.")
    return {"type": "reasoning" if kind in REASONING_PARTS else "text", "text": text}


def _add_response_item(messages: Messages, item: dict[str, Any]) -> None:
    """OpenAI's Responses API lists the reasoning, the text and each call of one turn as items of their own."""
    if item["type"] == "function_call_output":
        reply = {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
        messages.append(_message(reply))
    elif item["type"] == "reasoning":
        reasoning = item.get("content") or item.get("summary")
        if reasoning:
            messages.append(_message({"role": "assistant", "reasoning": reasoning}))
    elif item["type"] == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        call = _call({"id": item.get("call_id"), "type": "function", "function": function})
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        messages[-1].setdefault("tool_calls", []).append(call)
    else:
        raise InputError("has no role.")


def _add_message(messages: Messages, message: Message) -> None:
    """Reasoning that stands alone belongs to the turn of the assistant that follows it."""
    previous = messages[-1] if messages else {}
    only_reasoning = "reasoning_content" in previous and not previous["content"] and "tool_calls" not in previous
    if only_reasoning and message["role"] == "assistant" and "reasoning_content" not in message:
        previous.update(message)
    else:
        messages.append(message)


def _read_tools(record: Record, columns: dict[str, Any], column: str) -> list[Any]:
    tools = _schemas(record, columns, column)
    if tools:
        return tools
    functions = structure_in(columns.get("functions"))  # the name in OpenAI's older logs
    if isinstance(functions, list) and all(isinstance(item, dict) and "parameters" in item for item in functions):
        return [{"type": "function", "function": _without_padding(function)} for function in functions]
    return []


def _schemas(record: Record, columns: dict[str, Any], column: str) -> list[Any]:
    value = structure_in(columns.get(column))
    if not value or (isinstance(value, str) and value.strip() in ("", "null")):
        return []
    schemas = [structure_in(item) for item in (value if isinstance(value, list | tuple) else [value])]
    for schema in schemas:
        if isinstance(schema, str):
            raise record.error(f"the column {column!r} cannot be decoded: {why_undecodable(schema)}")
        if not isinstance(schema, dict):
            raise record.error(f"the column {column!r} must be a list of schemas, not {value!r:.60}.")
    return _without_padding(schemas)


def _without_padding(schema: Any) -> Any:
    """A file that was exported from columnar storage keeps the nulls with which that pads each object."""
    if isinstance(schema, list):
        return [_without_padding(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {key: _without_padding(value) for key, value in schema.items() if value is not None or key in MAY_BE_NULL}
