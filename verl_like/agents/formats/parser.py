"""From the sampled ids of a turn to its tool calls, and to its message in OpenAI's form."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from verl_like.agents.formats.base import CallFormat, FunctionCall, Schemas, WrittenCall
from verl_like.agents.formats.json_formats import Gemma4, GptOss, Hermes, Kimi, Llama
from verl_like.agents.formats.xml_formats import DeepSeekV4, Glm, MiniMax, Qwen3Coder, Seed
from verl_like.config.agents import MultiTurnConfig
from verl_like.data.template import CALL_ID, QUESTION
from verl_like.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

OPENING_TOKENS = 16  # at the end of a prompt; enough to hold a tag with which the template opens reasoning

MADE_UP = FunctionCall("made_up_name", {"made_up_key": "made_up_value"}, CALL_ID)

HERMES = Hermes()
FORMATS: dict[str, CallFormat] = {
    "hermes": HERMES,
    "qwen": HERMES,
    "chatml": HERMES,
    "qwen3_coder": Qwen3Coder(),
    "llama3_json": Llama(),
    "gpt-oss": GptOss(),
    "seed": Seed(),
    "glm": Glm(),
    "minimax": MiniMax(),
    "kimi": Kimi(),
    "deepseek_v4": DeepSeekV4(),
    "gemma4": Gemma4(),
}


@dataclass(frozen=True)
class ParsedTurn:
    text: str  # with special tokens, but without the stop token
    calls: list[WrittenCall]
    format: CallFormat

    def message(self, most_calls: int | None = None) -> dict[str, Any]:
        """Malformed calls stay in the content, and so do those beyond `most_calls`."""
        text = self.text
        tool_calls = []
        for call in self.calls[:most_calls]:
            if call.function:
                tool_calls.append(call.function.in_openai_form())
                head, _, tail = text.rpartition(call.text)
                text = head + tail
        message = {"role": "assistant"} | self.format.message(text)
        return message | {"tool_calls": tool_calls} if tool_calls else message


class ToolCallParser:
    def __init__(self, tokenizer: Tokenizer, config: MultiTurnConfig) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self.name = config.format or format_of_template(tokenizer) or "hermes"
        self.format = FORMATS[self.name]
        added = tokenizer.backend.get_added_vocab()
        format_stop_ids = [added[token] for token in self.format.stop_tokens if token in added]
        # A turn that may call must stop at these too. The engines know only the model's own stop ids.
        self.extra_stop_ids = tuple(each for each in format_stop_ids if each not in tokenizer.stop_ids)

    def warn_of_an_unknown_format(self) -> None:
        shows_calls = MADE_UP.name in _made_up_turn(self._tokenizer)
        if shows_calls and not self._config.format and not format_of_template(self._tokenizer):
            log.warning(
                "The chat template writes tool calls in an unknown format. Only calls in hermes's are run, so the "
                "prompts must ask for it."
            )

    def parse(self, token_ids: Sequence[int], prompt_ids: Sequence[int], schemas: Schemas) -> ParsedTurn:
        """A turn makes no calls if no tools are on offer."""
        tokenizer = self._tokenizer
        if len(token_ids) and token_ids[-1] in (*tokenizer.stop_ids, *self.extra_stop_ids):
            token_ids = token_ids[:-1]
        text = tokenizer.decode(token_ids, special_tokens=True)
        if not schemas:
            return ParsedTurn(text, [], self.format)
        before = tokenizer.decode(prompt_ids[-OPENING_TOKENS:], special_tokens=True)
        calls = self.format.calls_in(text, before, schemas, self._config.calls_in_reasoning)
        if self._config.format is None and self.format is not HERMES and not _any_well_formed(calls):
            # Hermes is verl's default, so a prompt may ask any model for it.
            hermes_calls = HERMES.calls_in(text, before, schemas, self._config.calls_in_reasoning)
            if _any_well_formed(hermes_calls) or not calls:
                calls = hermes_calls
        return ParsedTurn(text, calls, self.format)


def format_of_template(tokenizer: Tokenizer) -> str | None:
    """The format that reads back a call as the chat template writes it.

    The architecture does not tell: Qwen3-Coder shares its own with Qwen3, and Hermes with Llama.
    """
    text = _made_up_turn(tokenizer)
    schemas = [{"function": {"name": MADE_UP.name}}]
    for name, call_format in FORMATS.items():
        for call in call_format.calls_in(text, "", schemas, in_reasoning_too=True):
            if call.function and replace(call.function, id=CALL_ID) == MADE_UP:
                return name
    return None


def _made_up_turn(tokenizer: Tokenizer) -> str:
    """A turn with one call, as the model would write it."""
    turn = {"role": "assistant", "content": "", "tool_calls": [MADE_UP.in_openai_form()]}
    chat = tokenizer.template.try_render([QUESTION, turn])
    text = chat.removeprefix(tokenizer.template.try_render([QUESTION], True))
    terminator = tokenizer.terminators.of(True, None)
    return text.rsplit(terminator, 1)[0] if terminator else text


def _any_well_formed(calls: list[WrittenCall]) -> bool:
    return any(call.function for call in calls)
