"""Formats in which a call's arguments are one JSON object."""

import json
import re
from types import MappingProxyType
from typing import Any

from transformers.utils.chat_parsing import parse_response

from verl_like.agents.formats.base import REASONING, Block, CallFormat, FunctionCall, Schemas, parameters_by_tool


class Hermes(CallFormat):
    opening = "<tool_call>"
    closing = "</tool_call>"
    form = 'a JSON object with a "name", and an object of "arguments"'

    def functions(self, body: str, schemas: Schemas) -> list[FunctionCall]:
        call = _object(json.loads(body))
        return [_function(call.get("name"), call.get("arguments"))]

    def _first_place_for_a_tag(self, text: str, body_start: int) -> int:
        return _end_of_json(text, body_start)


class Llama(CallFormat):
    """The turn is the call, and has no closing tag. Semicolons separate several calls."""

    opening = r"<\|python_tag\|>|(?:\A|(?<=</think>))\s*\{"
    closing = "<|eom_id|>"
    form = 'a JSON object with a "name", and an object of "parameters"'
    stop_tokens = ("<|eom_id|>",)

    def functions(self, body: str, schemas: Schemas) -> list[FunctionCall]:
        functions = []
        while body.strip():
            end = _end_of_json(body, 0)
            call = _object(json.loads(body[:end]))
            if not call.keys() & {"parameters", "arguments"}:
                return []
            functions.append(_function(call.get("name"), call.get("parameters", call.get("arguments"))))
            body = body[end:].lstrip().removeprefix(";")
        return functions

    def _block(self, text: str, opening: re.Match[str]) -> Block:
        """Without the tag, JSON that is no call is an answer."""
        body = text[opening.start() :].removeprefix("<|python_tag|>")
        return Block(len(text), body, is_closed=opening[0] == "<|python_tag|>")


class GptOss(CallFormat):
    """A call is a message to `functions.NAME`. The recipient stands before the channel, or after it."""

    opening = r"(?:\A|<\|start\|>assistant)(?:<\|channel\|>\w+)? ?to=functions\."
    closing = "<|call|>"
    form = "a message to functions.NAME that holds a JSON object"
    stop_tokens = ("<|call|>",)
    reasoning = MappingProxyType({"<|channel|>analysis<|message|>": "<|end|>"})

    def functions(self, body: str, schemas: Schemas) -> list[FunctionCall]:
        header, _, arguments = body.partition("<|message|>")
        name = re.split(r"[\s<]", header)[0]
        return [_function(name, json.loads(arguments))]

    def message(self, text: str) -> dict[str, Any]:
        """The template refuses content that holds the tags of a channel."""
        parts = re.findall(r"<\|channel\|>(\w+).*?<\|message\|>(.*?)(?:<\|end\|>|\Z)", text, re.DOTALL)
        if not parts:
            return {"content": text}
        message = {"content": "\n".join(part for channel, part in parts if channel != "analysis")}
        thinking = "\n".join(part for channel, part in parts if channel == "analysis")
        return message | {"reasoning_content": thinking} if thinking else message

    def _block(self, text: str, opening: re.Match[str]) -> Block:
        body, closing, _ = text[opening.end() :].partition(self.closing)
        return Block(opening.end() + len(body) + len(closing), body)


class Kimi(CallFormat):
    opening = re.escape("<|tool_calls_section_begin|>")
    closing = "<|tool_calls_section_end|>"
    form = "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>JSON<|tool_call_end|>"
    value = r"<\|tool_call_begin\|>([^<]*)<\|tool_call_argument_begin\|>(.*?)(?:<\|tool_call_end\|>|\Z)"
    may_stay_open = True
    stop_tokens = ("<|im_end|>",)

    def functions(self, body: str, schemas: Schemas) -> list[FunctionCall]:
        functions = []
        for call_id, text in re.findall(self.value, body, re.DOTALL):
            arguments = _object(json.loads(text))
            name = self._name(call_id.strip(), arguments, parameters_by_tool(schemas))
            functions.append(FunctionCall(name, arguments, call_id.strip()))
        return functions

    def _name(self, call_id: str, arguments: dict[str, Any], tools: dict[str, dict[str, Any]]) -> str:
        """An id should be `functions.NAME:NUMBER`, but the model also writes ids of other forms."""
        written = call_id.removeprefix("functions.").partition(":")[0]
        if written in tools:
            return written
        named = [name for name in tools if name in call_id]
        fitting = [name for name, parameters in tools.items() if set(parameters.get("required", ())) <= set(arguments)]
        for candidates in (named, fitting):
            if len(candidates) == 1:
                return candidates[0]
        return written


class Gemma4(CallFormat):
    """Its keys have no quotes, and a token of its own stands for those of a string."""

    opening = re.escape("<|tool_call>")
    closing = "<tool_call|>"
    form = 'call:NAME{KEY:<|"|>text<|"|>,OTHER_KEY:3}'
    value = r'<\|"\|>.*?<\|"\|>'
    may_stay_open = True
    stop_tokens = ("<tool_call|>",)
    reasoning = MappingProxyType(REASONING | {"<|channel>thought": "<channel|>"})

    def functions(self, body: str, schemas: Schemas) -> list[FunctionCall]:
        call = re.fullmatch(r"call:([^{\s]+)(\{.*\})", body.strip(), re.DOTALL)
        if not call:
            return []
        dialect = {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}
        template = {"start_anchor": self.opening, "fields": {"arguments": {"content": "json", "content_args": dialect}}}
        return [_function(call[1], parse_response(call[2], template, prefix="").get("arguments"))]


def _end_of_json(text: str, start: int) -> int:
    """`start` if no JSON follows it."""
    after_space = len(text) - len(text[start:].lstrip())
    try:
        return json.JSONDecoder().raw_decode(text, after_space)[1]
    except (ValueError, RecursionError):
        return start


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("it is no JSON object")
    return value


def _function(name: Any, arguments: Any) -> FunctionCall:
    """Models also write the arguments as a string of JSON, or leave them out."""
    if not isinstance(name, str):
        raise ValueError("it has no name")
    arguments = arguments or {}
    return FunctionCall(name, _object(json.loads(arguments) if isinstance(arguments, str) else arguments))
