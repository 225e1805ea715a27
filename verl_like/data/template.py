"""A model's chat template, given each message in the form that it reads.

Templates are programs with habits of their own. Each is found by rendering a small chat, never from a model's name.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from verl_like.errors import InputError

Message = dict[str, Any]
Messages = list[Message]

# Unicode reserves these for a program's own use, so no text has them.
BREAK = "\ufdd0"  # no token reaches across it, and it has no token itself
MARK = "\ufdd1"  # stands for a turn's text while a template is examined
NEXT_MARK = "\ufdd2"  # stands for the text of the message after that turn
HIDDEN_THINK_END = "\ufdd3"  # stands for `</think>` where the template must not see it

QUESTION = {"role": "user", "content": "?"}
CALL_ID = "123456789"  # Mistral's templates insist on nine characters


@dataclass(frozen=True)
class CallForm:
    """How a template wants a tool call."""

    nested: bool  # the name and the arguments are under `function`
    arguments_as_text: bool

    def of(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        named = {"name": function.get("name"), "arguments": arguments}
        if self.nested:
            return {"type": "function"} | call | {"function": named}
        return call | named


class ChatTemplate:
    def __init__(self, backend: Any, arguments: dict[str, Any]) -> None:
        """`backend` is transformers' tokenizer. `arguments` are passed to the template for every chat."""
        self._backend = backend
        self._arguments = arguments
        self._source = str(backend.chat_template or "")
        self._call_forms: dict[bool, CallForm] = {}

    def render(self, messages: Messages, generation_prompt: bool = True, **arguments: Any) -> str:
        return self._render_as_given([self._adapted(message) for message in messages], generation_prompt, arguments)

    def try_render(self, messages: Messages, generation_prompt: bool = False, **arguments: Any) -> str:
        """For made-up chats. One that the template refuses gives no text."""
        try:
            return self.render(messages, generation_prompt, **arguments)
        except InputError:
            return ""

    def as_text(self, untrusted: str) -> str:
        """A form of the text in which the tokenizer finds no control token."""
        while self.control_tokens.search(untrusted):  # again, because tokens may overlap
            untrusted = self.control_tokens.sub(lambda match: match[0][0] + BREAK + match[0][1:], untrusted)
        return untrusted

    @cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """The special tokens, and the other added tokens that the template writes, such as `</tool_response>`."""
        return self._special_tokens_and_those_in(self._source)

    @cached_property
    def turn_tokens(self) -> re.Pattern[str]:
        """The control tokens that have no place within a message. `<think>` and `<tool_call>` have one."""
        plain_chat = [QUESTION, {"role": "assistant", "content": "!"}, QUESTION]
        return self._special_tokens_and_those_in(self.try_render(plain_chat, True), ("<think>", "</think>"))

    def _special_tokens_and_those_in(self, text: str, excepted: tuple[str, ...] = ()) -> re.Pattern[str]:
        added = self._backend.added_tokens_decoder.values()
        tokens = [token.content for token in added if token.special or token.content in text]
        tokens = [token for token in tokens if len(token.strip()) > 1 and token not in excepted]
        longest_first = sorted(tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _adapted(self, message: Message) -> Message:
        message = dict(message)
        if message.get("role") == "developer" and "developer" not in self._source:
            message["role"] = "system"
        if message.get("role") == "tool" and isinstance(message.get("content"), str):
            message["content"] = self.as_text(message["content"])
        if message.get("tool_calls"):
            message["tool_calls"] = [self._adapted_call(call) for call in message["tool_calls"]]
        if self._needs_parts and isinstance(message.get("content"), str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _adapted_call(self, call: Any) -> Any:
        if not isinstance(call, dict):  # an object of an agent loop's own, which transformers converts
            return call
        nested = "function" in call
        if nested not in self._call_forms:
            # Of forms that do equally well, the first is taken: the one in which the call was given.
            forms = [CallForm(nesting, as_text) for nesting in (nested, not nested) for as_text in (False, True)]
            self._call_forms[nested] = max(forms, key=lambda form: self._parts_of_a_call_shown(form, nested))
        return self._call_forms[nested].of(call)

    def _parts_of_a_call_shown(self, form: CallForm, given_nested: bool) -> int:
        function = {"name": "made_up_name", "arguments": {"made_up_key": "made_up_value"}}
        call = form.of({"id": CALL_ID} | ({"function": function} if given_nested else function))
        turn = self._adapted({"role": "assistant", "content": ""}) | {"tool_calls": [call]}
        text = self._try_as_given([self._adapted(QUESTION), turn])
        misprinted = "{'made_up_key'" in text or '\\"made_up_key' in text  # as Python would, or encoded twice
        shows_arguments = "made_up_value" in text and not misprinted
        return sum(["made_up_name" in text, shows_arguments])

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates, above all those of vision models, drop a message that is a plain string."""
        if MARK in self._try_as_given([{"role": "user", "content": MARK}]):
            return False
        return MARK in self._try_as_given([{"role": "user", "content": [{"type": "text", "text": MARK}]}])

    def _try_as_given(self, messages: Messages) -> str:
        try:
            return self._render_as_given(messages, False, {})
        except InputError:
            return ""

    def _render_as_given(self, messages: Messages, generation_prompt: bool, arguments: dict[str, Any]) -> str:
        if not self._source:
            raise InputError("the tokenizer has no chat template. Set the model's custom_chat_template.")
        options = self._arguments | arguments | {"tokenize": False, "add_generation_prompt": generation_prompt}
        try:
            return self._backend.apply_chat_template(messages, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template failed: {error}") from None
