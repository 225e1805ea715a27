"""Where the assistant's turns lie in a rendered chat: the text that the model would have written itself."""

import bisect
import json
from dataclasses import dataclass, field
from functools import cached_property

from verl_like.data.chats import Chat
from verl_like.data.template import HIDDEN_THINK_END, MARK, QUESTION, Message, Messages
from verl_like.data.terminators import PLAIN_TURN, REASONING_TURN, marked_call
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError

CALL_ID_ROOM = 200  # characters by which what follows a real call may be longer than what follows a made-up one


@dataclass(frozen=True)
class Span:
    start: int
    end: int


@dataclass(frozen=True)
class Rendered:
    text: str
    trained: dict[int, Span] = field(default_factory=dict)  # by the index of the message


@dataclass(frozen=True)
class Surroundings:
    """What a template writes before and after the content of one turn."""

    before: str
    after: str


def is_trained(message: Message) -> bool:
    """OpenAI's fine-tuning files give a weight of 0 to the turns that are only context."""
    return message["role"] == "assistant" and message.get("weight", 1) != 0


class Turns:
    """Rendering a part of a chat need not give a part of the whole, so each turn is found by marking it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._template = tokenizer.template
        self._terminators = tokenizer.terminators
        self._eos: str = tokenizer.backend.eos_token or ""
        self._headers: dict[str, list[str]] = {}

    def render(self, chat: Chat) -> Rendered:
        """The whole chat. Each turn is trained from after its header through its terminator."""
        messages = self._with_last_reasoning(chat.messages)
        text = self._render(messages, chat)
        if MARK in text:
            raise InputError(f"the text holds {MARK!a}, which Unicode reserves and which is no character.")
        trained: dict[int, Span] = {}
        end = 0
        for index, message in enumerate(messages):
            if not is_trained(message):
                continue
            around = self._surroundings(messages, index, chat)
            start = self._start(text, around, end, messages, index, chat)
            end = self._end(text, around, messages, index)
            if start > end:
                raise _unsupported(index)
            trained[index] = Span(start, end)

        last = len(messages) - 1
        if last in trained and not self._terminators.of("tool_calls" in messages[last], None):
            text += self._missing_terminator(messages[last])
            trained[last] = Span(trained[last].start, len(text))
        return Rendered(text, trained)

    def _missing_terminator(self, turn: Message) -> str:
        """The template leaves the last turn open. A model that was trained on it as it is would never stop."""
        calls = "tool_calls" in turn
        return self._terminators.of(calls, "tool" if calls else "user") or self._eos

    def _render(self, messages: Messages, chat: Chat) -> str:
        text = self._template.render(messages, False, **chat.template_arguments)
        return text.replace(HIDDEN_THINK_END, "</think>")

    def _surroundings(self, messages: Messages, index: int, chat: Chat) -> Surroundings:
        """The turn that stands in keeps the calls, because a template may need them to write the tools' replies."""
        turn = messages[index]
        stand_ins: Messages = [PLAIN_TURN]
        if "tool_calls" in turn:
            calling = PLAIN_TURN | {"tool_calls": [marked_call(call) for call in turn["tool_calls"]]}
            stand_ins = [calling] if turn["content"] else [calling | {"content": ""}, calling]
        for stand_in in stand_ins:
            text = self._render([*messages[:index], stand_in, *messages[index + 1 :]], chat)
            if MARK in text:
                return Surroundings(text.partition(MARK)[0], text.rpartition(MARK)[2])
        raise _unsupported(index)

    def _start(self, text: str, around: Surroundings, earliest: int, messages: Messages, index: int, chat: Chat) -> int:
        shared = _shared_length(around.before, text)
        for header in self._headers_of(chat):
            position = text.rfind(header, earliest, shared)
            if position >= 0:
                return position + len(header)
        if "tool_calls" in messages[index]:  # without a header, it starts where a turn's text would
            plain = self._render([*messages[:index], PLAIN_TURN, *messages[index + 1 :]], chat)
            shared = min(shared, _shared_length(plain.partition(MARK)[0], text))
        if shared < earliest:
            raise _unsupported(index)
        return shared

    def _end(self, text: str, around: Surroundings, messages: Messages, index: int) -> int:
        calls = "tool_calls" in messages[index]
        next_role = messages[index + 1]["role"] if index + 1 < len(messages) else None
        terminator = self._terminators.of(calls, next_role)
        if terminator:
            reach = len(self._terminators.glue(calls, next_role)) + CALL_ID_ROOM
            position = around.after.find(terminator, 0, reach)
            if position < 0:
                raise _unsupported(index)
            rest = around.after[position + len(terminator) :]
        elif next_role is None:
            rest = ""
        else:  # it ends with what the template writes after any turn
            rest = around.after.removeprefix(self._terminators.glue(calls, None).rstrip())
        if not text.endswith(terminator + rest):
            raise _unsupported(index)
        return len(text) - len(rest)

    def _headers_of(self, chat: Chat) -> list[str]:
        """The generation prompt, and its part before any `<think>`, which is all that earlier turns have of it."""
        key = json.dumps(chat.options, default=str) if chat.options else ""
        if key not in self._headers:
            prompt = self._template.try_render([QUESTION], True, **chat.options)
            question = self._template.try_render([QUESTION], False, **chat.options)
            header = prompt[_shared_length(question, prompt) :]
            self._headers[key] = list(filter(None, [header, header.partition("<think>")[0]]))
        return self._headers[key]

    def _with_last_reasoning(self, messages: Messages) -> Messages:
        """R1's template cuts the reasoning from every turn, also from the last, whose reasoning is to be taught."""
        last = messages[-1]
        if not is_trained(last) or not isinstance(last["content"], str) or not self._cuts_all_reasoning:
            return messages
        content = last["content"]
        if "</think>" not in content:
            if "reasoning_content" not in last:
                return messages
            content = f"<think>\n{last['reasoning_content']}\n</think>\n\n{content}"
        if "<think>" not in content:  # it was sampled after a prompt that ends with the tag
            content = f"<think>\n{content}"
        return [*messages[:-1], last | {"content": content.replace("</think>", HIDDEN_THINK_END)}]

    @cached_property
    def _cuts_all_reasoning(self) -> bool:
        inline = self._template.try_render([QUESTION, {"role": "assistant", "content": f"<think>{MARK}</think>!"}])
        apart = self._template.try_render([QUESTION, REASONING_TURN])
        return MARK not in inline and "</think>" not in inline and apart.count(MARK) == 1


def _shared_length(first: str, second: str) -> int:
    """Of the start that two texts have in common."""
    if second.startswith(first):
        return len(first)
    return bisect.bisect(range(1, len(first) + 1), False, key=lambda length: not second.startswith(first[:length]))


def _unsupported(index: int) -> InputError:
    return InputError(f"the chat template is not supported: message {index + 1} cannot be found in its output.")
