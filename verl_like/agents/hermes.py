"""The hermes format: each call is a JSON object between `<tool_call>` and `</tool_call>`."""

import json
import re
from dataclasses import dataclass
from typing import Any

from verl_like.agents.guard import BadCall

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
# The tags that open reasoning, each with the one that closes it.
REASONING = {"<think>": "</think>", "<thinking>": "</thinking>", "<seed:think>": "</seed:think>", "[THINK]": "[/THINK]"}

_TAG = re.compile("|".join(map(re.escape, [CALL_START, CALL_END, *REASONING, *REASONING.values()])))
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: dict[str, Any]

    def in_openai_form(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class CallSpan:
    """A call's place in the text, with its tags, and what stands between them."""

    start: int
    end: int
    body: str


def calls_in(text: str, before: str = "", in_reasoning_too: bool = False) -> list[CallSpan]:
    """The calls that a turn makes. `before` is the end of its prompt, in which the template may have opened reasoning.

    A call that the model only considers in its reasoning is not made. Tags within a call's arguments are text.
    """
    calls: list[CallSpan] = []
    position = 0
    before = before.rstrip()
    for opening in REASONING:
        if before.endswith(opening) and not in_reasoning_too:
            position = _end_of_reasoning(text, opening, 0)
    has_reasoned = before.endswith((*REASONING, *REASONING.values()))
    while tag := _TAG.search(text, position):
        position = tag.end()
        if tag[0] == CALL_START:
            call = _call_at(text, tag.start())
            if call:
                calls.append(call)
                position = call.end
        elif tag[0] == CALL_END or in_reasoning_too:
            continue
        elif tag[0] in REASONING:
            position = _end_of_reasoning(text, tag[0], position)
            has_reasoned = True
        elif not has_reasoned:  # the model closes reasoning that it began without a tag
            calls.clear()
            has_reasoned = True
    return calls


def parsed(body: str) -> FunctionCall:
    try:
        call = json.loads(body)
        name = call["name"]
        arguments = call.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if isinstance(name, str) and isinstance(arguments, dict):
            return FunctionCall(name, arguments)
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise BadCall('a call must be a JSON object with a "name", and an object of "arguments"')


def _end_of_reasoning(text: str, opening: str, position: int) -> int:
    closing = REASONING[opening]
    index = text.find(closing, position)
    return len(text) if index < 0 else index + len(closing)


def _call_at(text: str, start: int) -> CallSpan | None:
    """None if the opening tag at `start` is only mentioned, and never closed."""
    body_start = start + len(CALL_START)
    try:
        _, json_end = json.JSONDecoder().raw_decode(text, _after_space(text, body_start))
    except (ValueError, RecursionError):
        json_end = body_start
    next_tag = _TAG.search(text, json_end)
    if next_tag is None or next_tag[0] != CALL_END:
        return None
    return CallSpan(start, next_tag.end(), text[body_start : next_tag.start()])


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
