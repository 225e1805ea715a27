"""What all formats share: calls stand in blocks between two tags, and those within reasoning are not made."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

Schemas = list[dict[str, Any]]  # the tools on offer, in OpenAI's form

# The tags that open reasoning, each with the one that closes it.
REASONING = {"<think>": "</think>", "<thinking>": "</thinking>", "<seed:think>": "</seed:think>", "[THINK]": "[/THINK]"}


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None  # only where the model writes one

    def in_openai_form(self) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return call if self.id is None else {"id": self.id} | call


@dataclass(frozen=True)
class WrittenCall:
    text: str  # its block, with the tags; several calls may share one
    function: FunctionCall | None  # None if it is malformed


@dataclass(frozen=True)
class Block:
    end: int  # after the closing tag
    body: str
    is_closed: bool = True


class CallFormat:
    opening: str  # a regular expression
    closing: str
    form = ""  # what a call must be; the model is told so after a malformed one
    value = "(?!)"  # a regular expression for an argument's value, within which tags are text
    may_stay_open = False  # the end of the turn can stand for the closing tag
    stop_tokens: tuple[str, ...] = ()  # with which the model ends a turn that calls
    reasoning: Mapping[str, str] = MappingProxyType(REASONING)

    def __init__(self) -> None:
        literals = "|".join(map(re.escape, [self.closing, *self.reasoning, *self.reasoning.values()]))
        self._tag = re.compile(f"(?P<opening>{self.opening})|{literals}")
        self._value_or_tag = re.compile(f"(?P<value>{self.value})|{self._tag.pattern}", re.DOTALL)

    def functions(self, body: str, schemas: Schemas) -> list[FunctionCall]:
        """The calls in the body of a block. A malformed one gives none, or raises ValueError."""
        raise NotImplementedError

    def message(self, text: str) -> dict[str, Any]:
        """The fields of an assistant's message, from a turn whose calls have been taken out."""
        return {"content": text}

    def calls_in(self, text: str, before: str, schemas: Schemas, in_reasoning_too: bool = False) -> list[WrittenCall]:
        """The calls that a turn makes. `before` is the end of its prompt, which may have opened reasoning."""
        calls: list[WrittenCall] = []
        position = 0
        before = before.rstrip()
        for opening in self.reasoning:
            if before.endswith(opening) and not in_reasoning_too:
                position = self._end_of_reasoning(text, opening, 0)
        has_reasoned = before.endswith((*self.reasoning, *self.reasoning.values()))
        while tag := self._tag.search(text, position):
            position = tag.end()
            if tag["opening"]:
                block = self._block(text, tag)
                written = self._written(text[tag.start() : block.end], block, schemas) if block else []
                if block and written:
                    calls += written
                    position = block.end
            elif tag[0] == self.closing or in_reasoning_too:
                continue
            elif tag[0] in self.reasoning:
                position = self._end_of_reasoning(text, tag[0], position)
                has_reasoned = True
            elif not has_reasoned:  # the model closes reasoning that it began without a tag
                calls.clear()
                has_reasoned = True
        return calls

    def _written(self, text: str, block: Block, schemas: Schemas) -> list[WrittenCall]:
        try:
            functions = self.functions(block.body, schemas)
        except (ValueError, RecursionError):
            functions = []
        if not functions and block.is_closed:
            return [WrittenCall(text, None)]
        return [WrittenCall(text, function) for function in functions]

    def _block(self, text: str, opening: re.Match[str]) -> Block | None:
        """None if the opening tag is only mentioned, and never closed."""
        for found in self._value_or_tag.finditer(text, self._first_place_for_a_tag(text, opening.end())):
            if found[0] == self.closing:
                return Block(found.end(), text[opening.end() : found.start()])
            if not found["value"]:
                return None
        return Block(len(text), text[opening.end() :], is_closed=False) if self.may_stay_open else None

    def _first_place_for_a_tag(self, text: str, body_start: int) -> int:
        return body_start

    def _end_of_reasoning(self, text: str, opening: str, position: int) -> int:
        closing = self.reasoning[opening]
        index = text.find(closing, position)
        return len(text) if index < 0 else index + len(closing)


def parameters_by_tool(schemas: Schemas) -> dict[str, dict[str, Any]]:
    functions = [schema.get("function", schema) for schema in schemas]
    return {function["name"]: function.get("parameters") or {} for function in functions}
