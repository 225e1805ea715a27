"""Which parts of a chat do not survive its template."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from verl_like.data.chats import Chat
from verl_like.data.template import BREAK, Message
from verl_like.data.turns import Rendered
from verl_like.errors import InputError

TOOLS = "the tools' schemas"
CALLS = "tool calls"
REPLIES = "the replies of tools"
REASONING = "the reasoning of the last turn"
EARLIER_REASONING = "the reasoning of earlier turns"
MOST_SHAPES = 10_000
_THINK_TAG = re.compile("(</?think>)")


@dataclass(frozen=True)
class Part:
    name: str
    text: str
    message: int | None  # its index


class Survival:
    """Two checks, since neither is enough alone.

    A short text such as `7`, or the name of a tool, may be found in the output though the template dropped it. So one
    chat of each shape is rendered with a unique mark for each part. But a template may also cut a text for what it
    holds, so each row's own texts are looked for too.
    """

    def __init__(self, render: Callable[[Chat], Rendered]) -> None:
        self._render = render
        self._lost_by_shape: dict[tuple[Any, ...], set[str]] = {}

    def lost_parts(self, chat: Chat, texts: list[Part], rendered: Rendered) -> set[str]:
        """Their names. `texts` are the chat's. A part of a trained turn must lie within what is trained."""
        shape = _shape(chat, texts)
        if shape not in self._lost_by_shape:
            if len(self._lost_by_shape) == MOST_SHAPES:
                self._lost_by_shape.clear()
            self._lost_by_shape[shape] = self._lost_marks(chat)
        return self._lost_by_shape[shape] | {part.name for part in texts if not _is_shown(part, rendered)}

    def _lost_marks(self, chat: Chat) -> set[str]:
        marker = _Marker()
        try:
            rendered = self._render(marker.marked(chat))
        except InputError:  # the template insists on real values
            return set()
        for index, span in rendered.trained.items():
            for part in marker.parts:
                if part.message != index and part.text in rendered.text[span.start : span.end]:
                    raise InputError(
                        f"the chat template is not supported: it puts {part.name} into message {index + 1}."
                    )
        return {part.name for part in marker.parts if not _is_shown(part, rendered)}


def texts_of(chat: Chat) -> list[Part]:
    """The texts and the reasoning of all messages, leaving out those that are blank."""
    parts = []
    for index, message in enumerate(chat.messages):
        is_last = index == len(chat.messages) - 1
        for name, text in _named_pieces(message, is_last):
            if name:
                parts.append(Part(name, text, index))
        if "reasoning_content" in message and message["reasoning_content"].strip():
            parts.append(Part(_reasoning_name(is_last), message["reasoning_content"], index))
    return parts


def _named_pieces(message: Message, is_last: bool) -> list[tuple[str, str]]:
    """The content's text, cut at its `<think>` tags. The tags and blank pieces have no name."""
    content = message["content"]
    role = message["role"]
    text_name = REPLIES if role == "tool" else f"the text of {role:.40} messages"
    if not isinstance(content, str):
        texts = [part["text"] for part in content if part["type"] == "text"]
        return [(text_name, text) for text in texts if text.strip()]
    if role != "assistant" or "</think>" not in content:
        return [(text_name, content)] if content.strip() else []
    pieces = _THINK_TAG.split(content)
    named = []
    for piece, following in zip(pieces, [*pieces[1:], ""], strict=True):
        if not piece.strip() or _THINK_TAG.fullmatch(piece):
            named.append(("", piece))
        elif following == "</think>":
            named.append((_reasoning_name(is_last), piece))
        else:
            named.append((text_name, piece))
    return named


def _reasoning_name(is_last: bool) -> str:
    return REASONING if is_last else EARLIER_REASONING


def _shape(chat: Chat, texts: list[Part]) -> tuple[Any, ...]:
    """Equal for chats that differ only in their words."""
    messages = []
    for message in chat.messages:
        calls = [bool(call.get("function", call)["arguments"]) for call in message.get("tool_calls", ())]
        messages.append((message["role"], *message, message.get("weight") == 0, *calls))
    parts = [(part.name, part.message) for part in texts]
    return *messages, *parts, len(chat.tools), repr(chat.options)


def _is_shown(part: Part, rendered: Rendered) -> bool:
    text = rendered.text
    if part.message in rendered.trained:
        span = rendered.trained[part.message]
        text = text[span.start : span.end]
    wanted = part.text.strip()
    if wanted in text:
        return True
    text = text.replace(BREAK, "")
    as_json = [json.dumps(wanted, ensure_ascii=escaped)[1:-1] for escaped in (False, True)]
    return any(form in text for form in [wanted, *as_json])


class _Marker:
    """Replaces each part of a chat with a number, which no change of case or escaping alters."""

    def __init__(self) -> None:
        self.parts: list[Part] = []

    def marked(self, chat: Chat) -> Chat:
        last = len(chat.messages) - 1
        messages = [self._message(message, index, index == last) for index, message in enumerate(chat.messages)]
        return replace(chat, messages=messages, tools=[self._tool(tool) for tool in chat.tools])

    def _mark(self, name: str, message: int | None) -> str:
        self.parts.append(Part(name, f"7093{len(self.parts):06}4817", message))
        return self.parts[-1].text

    def _message(self, message: Message, index: int, is_last: bool) -> Message:
        marked = dict(message)
        pieces = _named_pieces(message, is_last)
        marked["content"] = "".join(self._mark(name, index) if name else text for name, text in pieces)
        if message.get("reasoning_content", "").strip():
            marked["reasoning_content"] = self._mark(_reasoning_name(is_last), index)
            marked["thinking"] = marked["reasoning_content"]
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        function = call.get("function", call) | {"name": self._mark(CALLS, index)}
        if function["arguments"]:
            function["arguments"] = {"key": self._mark(CALLS, index)}
        return call | {"function": function} if "function" in call else function

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        nested = isinstance(tool.get("function"), dict)
        function = dict(tool["function"] if nested else tool)
        function["name"] = self._mark(TOOLS, None)
        if function.get("description"):
            function["description"] = self._mark(TOOLS, None)
        parameters = function.get("parameters")
        if isinstance(parameters, dict) and parameters.get("properties"):
            properties = {self._mark(TOOLS, None): {"type": "string", "description": "?"}}
            function["parameters"] = {"type": "object", "properties": properties, "required": []}
        return tool | {"function": function} if nested else function
