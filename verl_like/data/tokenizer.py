"""Text to token ids and back, the same way for the engine and the trainer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from verl_like.data.template import BREAK, CALL_ID, MARK, NEXT_MARK, QUESTION, ChatTemplate, Message, Messages
from verl_like.data.terminators import CALL, CALLING_TURN, PLAIN_TURN, Terminators, marked_call
from verl_like.errors import InputError

__all__ = ["MARK", "Messages", "Tokenizer"]


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    offsets: list[tuple[int, int]]  # the characters of the text that each token stands for


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        template_arguments: dict[str, Any] | None = None,
        images: bool = False,
    ) -> None:
        self.processor: Any = _load(AutoProcessor, folder, trust_remote_code) if images else None
        self.backend: Any = _load(AutoTokenizer, folder, trust_remote_code)
        if not self._ids("a"):
            raise InputError(f"{folder} has no tokenizer files.")
        chat_template = chat_template or getattr(self.processor, "chat_template", None)
        if chat_template:
            self.backend.chat_template = chat_template
        self.template = ChatTemplate(self.backend, template_arguments or {})
        self.vocabulary: int = max(self.backend.get_vocab().values()) + 1
        self.image_id: int = getattr(self.processor, "image_token_id", -1)  # of the placeholder
        self._image_tokens: dict[tuple[int, int], list[int]] = {}

        self.declared_stop_ids = _declared_stop_ids(folder, self.backend.eos_token_id)
        added = self.backend.added_tokens_decoder
        declared = [added[token_id].content for token_id in self.declared_stop_ids if token_id in added]
        self.terminators = Terminators(self.template, declared)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The model's own, and the template's terminators, which a base model's files do not list."""
        terminators = map(self.backend.convert_tokens_to_ids, self.terminators.that_stop())
        return tuple(sorted({*self.declared_stop_ids, *terminators}))

    def render(self, messages: Messages, generation_prompt: bool = True, **arguments: Any) -> str:
        """The text to `encode`. Control tokens in the replies of tools stay text."""
        return self.template.render(messages, generation_prompt, **arguments)

    def as_text(self, untrusted: str) -> str:
        """A form of the text in which `encode` finds no control token, also after it has gone through `render`."""
        return self.template.as_text(untrusted)

    def shows_tools(self, schemas: list[dict[str, Any]]) -> bool:
        return self.render([QUESTION], tools=schemas) != self.render([QUESTION])

    def after_turn(self, replies: Messages, **arguments: Any) -> list[int]:
        """What follows the model's stop token: the template's glue, the replies as text, and the next turn's start."""
        role = replies[0]["role"]
        replies = [reply | {"content": self._content_as_text(reply["content"])} for reply in replies]
        turn: Message = PLAIN_TURN
        if self._follows_a_call(role):
            replies = [{"name": "tool", "tool_call_id": f"{index:09}"} | reply for index, reply in enumerate(replies)]
            calls = [{"id": reply["tool_call_id"], "function": {"name": reply["name"]}} for reply in replies]
            turn = {**CALLING_TURN, "tool_calls": [marked_call(CALL | call) for call in calls]}
        marks = self.template.try_render([QUESTION, turn], **arguments).count(MARK) or 1
        *before, rest = self.render([QUESTION, turn, *replies], **arguments).split(MARK, marks)
        marked_replies = sum(reply["content"] == MARK for reply in replies)
        if not before or rest.count(MARK) < marked_replies:
            raise InputError(f"The chat template cannot show a {role} message after a turn of the model.")
        terminator = self.terminator_before(role)
        if terminator:
            rest = rest.split(terminator, 1)[-1]
        rest = rest.encode(errors="replace").decode()  # a reply may hold half of a surrogate pair
        return self.encode([rest], [True])[0]

    def terminator_before(self, role: str) -> str:
        """With which the template ends a turn of the model when a message of this role follows."""
        return self.terminators.of(self._follows_a_call(role), role)

    @cached_property
    def replies_need_calls(self) -> bool:
        """Some templates show a tool's reply only after its call, as gpt-oss's, or take an id from it, as Kimi's."""
        reply = {"role": "tool", "content": NEXT_MARK}
        named = reply | {"name": "f", "tool_call_id": CALL_ID}
        after_call = self.template.try_render([QUESTION, CALLING_TURN, named]).rpartition(MARK)[2]
        if NEXT_MARK not in after_call:
            return False
        if NEXT_MARK not in self.template.try_render([QUESTION, PLAIN_TURN, reply]):
            return True
        return CALL_ID in after_call and CALL_ID not in self.template.try_render([QUESTION, PLAIN_TURN, named])

    def _follows_a_call(self, role: str) -> bool:
        return role == "tool" and self.replies_need_calls

    def _content_as_text(self, content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
        if isinstance(content, str):
            return self.as_text(content)
        return [part | {"text": self.as_text(part["text"])} if "text" in part else part for part in content]

    def image_tokens(self, image: Any) -> list[int]:
        """What an image's placeholder grows to. Only its size matters, and processing it can take half a second."""
        if image.size not in self._image_tokens:
            encoded = self.processor(text=[self.processor.image_token], images=[[image]], add_special_tokens=False)
            self._image_tokens[image.size] = [int(token) for token in encoded["input_ids"][0]]
        return self._image_tokens[image.size]

    def encode(self, texts: Sequence[str], templated: Sequence[bool]) -> list[list[int]]:
        """A template writes its own special tokens. Raw text gets the tokenizer's BOS, unless it starts with one."""
        batch = self.backend(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        rows = []
        for text, ids, is_templated in zip(texts, batch["input_ids"], templated, strict=True):
            if BREAK in text:
                first, *others = text.split(BREAK)
                ids = self._ids(first)
                for piece in others:
                    ids += self._ids("\n" + piece)[self._newline_length :]
            rows.append(ids if is_templated else self.missing_bos(ids) + ids)
        return rows

    def encode_with_offsets(self, text: str) -> Tokens:
        """Adds no BOS."""
        first, *others = text.split(BREAK)
        tokens = self._tokens(first)
        position = len(first)
        for piece in others:
            more = self._tokens("\n" + piece)  # the newline takes the place of the break
            for index in range(self._newline_length, len(more.ids)):
                start, end = more.offsets[index]
                tokens.ids.append(more.ids[index])
                tokens.offsets.append((position + start, position + end))
            position += len(BREAK) + len(piece)
        return tokens

    def missing_bos(self, ids: list[int]) -> list[int]:
        """What to put before the ids of a raw text."""
        return [] if ids[:1] == self._start_of_raw_text else list(self._start_of_raw_text)

    def decode(self, ids: Sequence[int], special_tokens: bool = False) -> str:
        return self.backend.decode(
            list(ids), skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )

    def _ids(self, text: str) -> list[int]:
        return self.backend(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _tokens(self, text: str) -> Tokens:
        encoded = self.backend(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return Tokens(encoded["input_ids"], encoded["offset_mapping"])

    @cached_property
    def _newline_length(self) -> int:
        """Some tokenizers put a space before any text. What follows a break is therefore encoded after a newline."""
        return len(self._ids("\n"))

    @cached_property
    def _start_of_raw_text(self) -> list[int]:
        bos = self.backend.bos_token_id
        return [bos] if self.backend("a")["input_ids"][0] == bos else []


def _load(auto_class: Any, folder: Path, trust_remote_code: bool) -> Any:
    try:
        return auto_class.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ImportError:
        raise InputError(f"{folder} holds a vision model. Install the `vision` extra.") from None
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"The tokenizer in {folder} cannot be loaded: {reason}") from None


def generation_defaults(folder: Path) -> dict[str, Any]:
    """The model's generation_config.json. Without one, transformers takes the token ids from config.json."""
    path = folder / "generation_config.json"
    if path.exists():
        return _read_json(path)
    path = folder / "config.json"
    config = _read_json(path) if path.exists() else {}
    return {name: config[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in config}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def _declared_stop_ids(folder: Path, eos: int | None) -> tuple[int, ...]:
    """The only thing that is taken from the checkpoint's generation defaults."""
    listed = generation_defaults(folder).get("eos_token_id")
    if not isinstance(listed, list):
        listed = [listed]
    return tuple(sorted({token_id for token_id in [*listed, eos] if token_id is not None}))
