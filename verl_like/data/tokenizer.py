"""Text to token ids and back, the same way for the engine and the trainer."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from verl_like.errors import InputError

Messages = list[dict[str, Any]]
MARK = "\ue000"  # stands for a turn's text while a template is examined; a private character, which no text has
BREAK = "\ufdd0"  # no token reaches across it, and it has no token itself; Unicode reserves it for such uses


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        template_arguments: dict[str, Any] | None = None,
        images: bool = False,
    ) -> None:
        try:
            self.processor = (
                AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code) if images else None
            )
            self.backend: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except ImportError:
            raise InputError(f"{folder} holds a vision model. Install the `vision` extra.") from None
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise InputError(f"The tokenizer in {folder} cannot be loaded: {reason}") from None
        if not self.backend("a", add_special_tokens=False)["input_ids"]:
            raise InputError(f"{folder} has no tokenizer files.")
        if template := chat_template or getattr(self.processor, "chat_template", None):
            self.backend.chat_template = template
        self._template_arguments = template_arguments or {}
        self.image_id: int = getattr(self.processor, "image_token_id", -1)  # of the placeholder
        self._image_tokens: dict[tuple[int, int], list[int]] = {}
        self.vocabulary: int = max(self.backend.get_vocab().values()) + 1
        self.stop_ids = _stop_ids(folder, self.backend.eos_token_id)

    def render(self, messages: Messages, generation_prompt: bool = True, **arguments: Any) -> str:
        if not self.backend.chat_template:
            raise InputError("the tokenizer has no chat template. Set the model's custom_chat_template.")
        if self._needs_parts:
            messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        return self._rendered(messages, generation_prompt, **self._template_arguments | arguments)

    def _rendered(self, messages: Messages, generation_prompt: bool, **arguments: Any) -> str:
        try:
            options = {"tokenize": False, "add_generation_prompt": generation_prompt}
            return self.backend.apply_chat_template(messages, **options, **arguments)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template failed: {error}") from None

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of vision models drop a message that is a plain string."""
        try:
            return bool(self.processor) and MARK not in self._rendered([{"role": "user", "content": MARK}], False)
        except InputError:
            return True

    def shows_tools(self, schemas: list[dict[str, Any]]) -> bool:
        chat = [{"role": "user", "content": MARK}]
        return self.render(chat, tools=schemas) != self.render(chat)

    def terminator(self, after_turn: str) -> str:
        """The start of `after_turn`, up to the special token with which the model ends its turn, if there is one."""
        ids = self.backend(after_turn.lstrip()[:100], add_special_tokens=False)["input_ids"][:1]
        token = self.backend.convert_ids_to_tokens(ids[0]) if ids and ids[0] in self._added else None
        return after_turn[: after_turn.index(token) + len(token)] if token else ""

    @cached_property
    def _added(self) -> set[int]:
        return set(self.backend.added_tokens_decoder)

    def after_turn(self, replies: Messages) -> list[int]:
        """What follows the model's stop token: the template's glue, the replies as text, and the next turn's start."""
        replies = [reply | {"content": self.as_text(reply["content"])} for reply in replies]
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}, *replies]
        _, mark, rest = self.render(chat).partition(MARK)
        if not mark or rest.count(MARK) < sum(reply["content"] == MARK for reply in replies):
            raise InputError(f"The chat template cannot show a {replies[0]['role']} message after a turn of the model.")
        rest = rest.removeprefix(self.terminator(rest)).encode(errors="replace").decode()
        return self.encode([rest], [True])[0]

    def as_text(self, untrusted: str) -> str:
        """A form of the text in which `encode` finds no control token, also after it has gone through `render`."""
        while self._control_tokens.search(untrusted):
            untrusted = self._control_tokens.sub(lambda token: token[0][0] + BREAK + token[0][1:], untrusted)
        return untrusted

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """The special tokens, and the other added tokens that the template writes, such as `</tool_response>`."""
        template = str(self.backend.chat_template)
        added = self.backend.added_tokens_decoder.values()
        tokens = [token.content for token in added if token.special or token.content in template]
        tokens = [token for token in tokens if len(token.strip()) > 1]
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    def _encode_pieces(self, text: str) -> list[int]:
        first, *others = text.split(BREAK)
        ids = self.backend.encode(first, add_special_tokens=False, verbose=False)
        anchor = self.backend.encode("\n", add_special_tokens=False)  # some tokenizers put a space before any text
        for piece in others:
            ids += self.backend.encode("\n" + piece, add_special_tokens=False, verbose=False)[len(anchor) :]
        return ids

    def image_tokens(self, image: Any) -> list[int]:
        """What an image's placeholder grows to. Only its size matters, and processing it can take half a second."""
        if image.size not in self._image_tokens:
            assert self.processor is not None
            encoded = self.processor(text=[self.processor.image_token], images=[[image]], add_special_tokens=False)
            self._image_tokens[image.size] = [int(token) for token in encoded["input_ids"][0]]
        return self._image_tokens[image.size]

    def encode(self, texts: Sequence[str], templated: Sequence[bool]) -> list[list[int]]:
        """A template writes its own special tokens. Raw text gets the tokenizer's BOS, unless it starts with one."""
        encoded = self.backend(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        bos = self.backend.bos_token_id
        start = [bos] if self.backend("a")["input_ids"][0] == bos else []
        whole = zip(texts, encoded["input_ids"], strict=True)
        rows = zip([self._encode_pieces(text) if BREAK in text else ids for text, ids in whole], templated, strict=True)
        return [ids if chat or ids[:1] == start else start + ids for ids, chat in rows]

    def decode(self, ids: Sequence[int], special_tokens: bool = False) -> str:
        return self.backend.decode(
            list(ids), skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )


def _as_parts(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _stop_ids(folder: Path, eos: int | None) -> tuple[int, ...]:
    """The only thing that is taken from the checkpoint's generation defaults."""
    path = folder / "generation_config.json"
    path = path if path.exists() else folder / "config.json"
    try:
        listed = json.loads(path.read_text("utf-8-sig")).get("eos_token_id") if path.exists() else None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    return tuple(
        sorted({token for token in (*(listed if isinstance(listed, list) else [listed]), eos) if token is not None})
    )
