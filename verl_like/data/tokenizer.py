"""Text to token ids and back, the same way for the engine and the trainer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from verl_like.data.files import Record
from verl_like.errors import InputError

Messages = list[dict[str, Any]]


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool = False,
        chat_template: str | None = None,
        template_arguments: dict[str, Any] | None = None,
    ) -> None:
        try:
            self.backend: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise InputError(f"The tokenizer in {folder} cannot be loaded: {str(error).splitlines()[0]}") from None
        if not self.backend("a", add_special_tokens=False)["input_ids"]:
            raise InputError(f"{folder} has no tokenizer files.")
        if chat_template:
            self.backend.chat_template = chat_template
        self._template_arguments = template_arguments or {}
        self.vocabulary: int = max(self.backend.get_vocab().values()) + 1
        self.stop_ids = _stop_ids(folder, self.backend.eos_token_id)

    def render(self, record: Record, messages: Messages, generation_prompt: bool = True, **arguments: Any) -> str:
        if not self.backend.chat_template:
            raise record.error(
                "the row is a chat, but the tokenizer has no chat template. Set the model's custom_chat_template."
            )
        try:
            return self.backend.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **self._template_arguments | arguments,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise record.error(f"the chat template failed: {error}") from None

    def encode(self, texts: Sequence[str], templated: Sequence[bool]) -> list[list[int]]:
        """A template writes its own special tokens. Raw text gets the tokenizer's BOS, unless it starts with one."""
        encoded = self.backend(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        bos = self.backend.bos_token_id
        start = [bos] if self.backend("a")["input_ids"][0] == bos else []
        rows = zip(encoded["input_ids"], templated, strict=True)
        return [ids if chat or ids[:1] == start else start + ids for ids, chat in rows]

    def decode(self, ids: Sequence[int], special_tokens: bool = False) -> str:
        return self.backend.decode(ids, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False)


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
