"""The examples of supervised fine-tuning: token ids, and a mask of those that are trained."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from verl_like.config.sft import SftDataConfig
from verl_like.data.custom import records_of
from verl_like.data.files import Record, read_records
from verl_like.data.images import grown_tokens, take_pictures, with_images
from verl_like.data.rows import Rows, checked_messages, checked_text
from verl_like.data.tokenizer import MARK, Messages, Tokenizer
from verl_like.errors import InputError
from verl_like.images import EncodedImage

log = logging.getLogger(__name__)

Encoded = tuple[list[int], list[bool], tuple[EncodedImage, ...]]


@dataclass(frozen=True)
class Example:
    ids: np.ndarray
    mask: np.ndarray
    pictures: tuple[EncodedImage, ...]


class Examples(Rows[Example]):
    _config: SftDataConfig

    def __init__(self, config: SftDataConfig, tokenizer: Tokenizer, split: str) -> None:
        super().__init__(config, tokenizer, split, "max_length")
        chats = config.layout == "chats" or (config.layout == "auto" and self._has_chats())
        known = (config.response_key, config.tools_key, config.enable_thinking_key, config.image_key)
        records = records_of(config, tokenizer, split, config.messages_key if chats else config.prompt_key, known)
        emptied = sum(self._add(record, *(self._chat if chats else self._pair)(record)) for record in records)
        if emptied:
            log.warning("%s: dropped %d rows of which truncation left nothing to train on.", self.key, emptied)
        self._close()

    def _has_chats(self) -> bool:
        config = self._config
        name = (config.train_files if self._split == "train" else config.val_files)[0]
        try:
            first = next(read_records(name, self.key, config.prompt_key, [config.messages_key], self._split))
        except (InputError, StopIteration):  # it has no pairs; reading it as chats will say what else is wrong
            return True
        return config.messages_key in first.columns

    def _add(self, record: Record, ids: list[int], mask: list[bool], pictures: tuple[EncodedImage, ...]) -> bool:
        """Returns whether truncation took every trained token."""
        grown = grown_tokens(record, ids, pictures, self._tokenizer)
        if (cut := self._fitted(record, ids, grown)) is None:
            return False
        ids, mask = cut(ids), [False, *cut(mask)[1:]]  # nothing predicts the first token
        if not any(mask):
            return True
        start = mask.index(True)
        if pictures and self._tokenizer.image_id in ids[start:]:
            raise record.error("images must come before the first turn of the assistant.")
        prompt = with_images(ids[:start], pictures, grown, self._tokenizer)[0]
        example = Example(
            np.array(prompt + ids[start:], np.int32), np.array([False] * len(prompt) + mask[start:]), pictures
        )
        self._keep(example, record, len(example.ids), len(pictures))
        return False

    def _pair(self, record: Record) -> Encoded:
        config, tokenizer = self._config, self._tokenizer
        question = _text_at(record, config.prompt_key, config.prompt_dict_keys)
        answer = _text_at(record, config.response_key, config.response_dict_keys)
        _, chat, pictures = take_pictures(record, [{"role": "user", "content": question}], config, tokenizer)
        assert not isinstance(chat, str)
        with record.blamed():
            texts = [tokenizer.render(chat), answer + (tokenizer.backend.eos_token or "")]
        prompt, response = tokenizer.encode([checked_text(record, text) for text in texts], [True, True])
        return prompt + response, [False] * len(prompt) + [True] * len(response), pictures

    def _chat(self, record: Record) -> Encoded:
        config, tokenizer = self._config, self._tokenizer
        _, chat, pictures = take_pictures(record, checked_messages(record, config.messages_key), config, tokenizer)
        assert not isinstance(chat, str)
        tools, thinking = record.columns.get(config.tools_key), record.columns.get(config.enable_thinking_key)
        arguments: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        try:
            arguments |= {"tools": json.loads(tools) if isinstance(tools, str) else tools} if tools else {}
        except ValueError:
            raise record.error(f"the column {config.tools_key!r} is not valid JSON.") from None
        with record.blamed():
            text = tokenizer.render(chat, False, **arguments)
            spans = list(_assistant_spans(tokenizer, chat, text, arguments))
        if not spans:
            raise record.error("the chat has no turn of the assistant.")
        encoded = tokenizer.backend(
            checked_text(record, text), add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.array(encoded["offset_mapping"]).T
        mask = np.any([(ends > start) & (starts < end) for start, end in spans], 0)
        return encoded["input_ids"], mask.tolist(), pictures


def _text_at(record: Record, column: str, path: tuple[str, ...]) -> str:
    value: Any = record.columns
    for name in (column, *path):
        value = value.get(name) if isinstance(value, dict) else None
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise record.error(f"{'.'.join((column, *path))} must be a text, not {value!r:.60}.")
    return str(value)


def _assistant_spans(
    tokenizer: Tokenizer, chat: Messages, text: str, arguments: dict[str, Any]
) -> Iterator[tuple[int, int]]:
    """Where in `text`, the whole chat, the model would have written: from each turn's header through its terminator.

    Rendering a part of a chat need not give a part of the whole, so each turn is found by replacing it with a mark.
    """
    opening = [{"role": "user", "content": MARK}]
    header = tokenizer.render(opening, True, **arguments).removeprefix(tokenizer.render(opening, False, **arguments))
    end = 0
    for index, message in enumerate(chat):
        if message["role"] != "assistant":
            continue
        marked = [*chat[:index], {"role": "assistant", "content": MARK}, *chat[index + 1 :]]
        before, mark, after = tokenizer.render(marked, False, **arguments).partition(MARK)
        if not mark or not text.endswith(after):
            raise InputError(f"the chat template is not supported: message {index + 1} cannot be found in its output.")
        start = len(os.path.commonprefix([before, text]))  # noqa: RUF071
        for known in filter(None, (header, header.partition("<think>")[0])):
            if (found := text.rfind(known, end, start)) >= 0:
                start = found + len(known)
                break
        end = len(text) - len(after) + len(tokenizer.terminator(after))
        yield start, end
