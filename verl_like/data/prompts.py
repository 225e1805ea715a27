"""Prompts, checked and tokenised before any model loads."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from verl_like.config.schema import DataConfig
from verl_like.data.files import Record, read_records
from verl_like.data.order import subset
from verl_like.data.store import RowStore
from verl_like.data.tokenizer import Messages, Tokenizer
from verl_like.errors import InputError

log = logging.getLogger(__name__)
ANSWER_COLUMNS = ("ground_truth", "answer", "solution")
DEFAULT_SOURCE = "default"
ENCODED_AT_ONCE = 256


@dataclass(frozen=True)
class Prompt:
    record: Record
    content: str | Messages
    ids: np.ndarray
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]


class Prompts:
    """The rows of `data.train_files` or `data.val_files`."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, split: str) -> None:
        self._config, self._tokenizer, self.key = config, tokenizer, f"data.{split}_files"
        self._store: RowStore[Prompt] = RowStore()
        self.longest = 0
        self.examples: dict[tuple[str, bool], Record] = {}  # a row for each data source, with and without an answer
        files = config.train_files if split == "train" else config.val_files
        known = (config.reward_fn_key, "reward_model", "extra_info", "tools", *self._answer_columns)
        dropped = self._add(r for name in files for r in read_records(name, self.key, config.prompt_key, known, split))
        if dropped:
            log.info("%s: dropped %d rows of over %d tokens.", self.key, dropped, config.max_prompt_length)
        limit = config.train_max_samples if split == "train" else config.val_max_samples
        self._used = subset(len(self._store), limit, config.order_seed, config.shuffle)
        if not len(self):
            reason = f" within data.max_prompt_length={config.max_prompt_length}" if dropped else ""
            raise InputError(f"{self.key}={', '.join(files)} has no rows{reason}.")

    def __len__(self) -> int:
        return len(self._used)

    def __getitem__(self, index: int) -> Prompt:
        return self._store[int(self._used[index])]

    @property
    def _answer_columns(self) -> tuple[str, ...]:
        return (self._config.answer_key,) if self._config.answer_key else ANSWER_COLUMNS

    def _add(self, records: Iterable[Record]) -> int:
        dropped = 0
        for record, content, ids in self._encoded(iter(records)):
            if not ids:
                raise record.error("the prompt is empty.")
            if len(ids) > self._config.max_prompt_length:
                if self._config.filter_overlong_prompts:
                    dropped += 1
                    continue
                ids = self._truncated(record, ids)
            source = record.columns.get(self._config.reward_fn_key)
            source = DEFAULT_SOURCE if source in (None, "") else str(source)
            truth, extra_info = self._ground_truth(record), _mapping(record, "extra_info")
            self._store.append(Prompt(record, content, np.array(ids, np.int32), source, truth, extra_info), record)
            self.longest = max(self.longest, len(ids))
            self.examples.setdefault((source, truth not in (None, "")), record)
        return dropped

    def _encoded(self, records: Iterator[Record]) -> Iterator[tuple[Record, str | Messages, list[int]]]:
        while chunk := list(itertools.islice(records, ENCODED_AT_ONCE)):
            contents = [self._content(record) for record in chunk]
            texts = [self._text(record, content) for record, content in zip(chunk, contents, strict=True)]
            ids = self._tokenizer.encode(texts, [not isinstance(content, str) for content in contents])
            yield from zip(chunk, contents, ids, strict=True)

    def _content(self, record: Record) -> str | Messages:
        value = record.columns[self._config.prompt_key]
        if not isinstance(value, str):
            return checked_messages(record, self._config.prompt_key)
        if not value.strip():
            raise record.error(f"the column {self._config.prompt_key!r} is empty.")
        return [{"role": "user", "content": value}] if self._config.plain_prompts == "user" else value

    def _text(self, record: Record, content: str | Messages) -> str:
        if record.columns.get(self._config.image_key) or record.columns.get(self._config.video_key):
            raise record.error("images and videos are not supported.")
        tools = {"tools": record.columns["tools"]} if record.columns.get("tools") else {}
        return checked_text(
            record, content if isinstance(content, str) else self._tokenizer.render(record, content, **tools)
        )

    def _truncated(self, record: Record, ids: list[int]) -> list[int]:
        limit, side = self._config.max_prompt_length, self._config.truncation
        if side == "error":
            raise record.error(
                f"the prompt has {len(ids)} tokens, and data.max_prompt_length={limit}. Raise it, or set "
                "data.filter_overlong_prompts=true or data.truncation."
            )
        return truncate(ids, limit, side)

    def _ground_truth(self, record: Record) -> Any:
        if key := self._config.answer_key:
            if key not in record.columns:
                raise record.error(f"there is no column {key!r} (data.answer_key).")
            return record.columns[key]
        found = (_mapping(record, "reward_model").get("ground_truth"), *map(record.columns.get, ANSWER_COLUMNS))
        return next((value for value in found if value is not None), None)


def truncate(ids: list[int], limit: int, side: str) -> list[int]:
    """`side` is the part that is cut."""
    head = {"left": 0, "right": limit, "middle": limit // 2}[side]
    return ids[:head] + ids[len(ids) - (limit - head) :]


def checked_messages(record: Record, column: str) -> Messages:
    messages = record.columns[column]
    if not isinstance(messages, list) or not messages:
        raise record.error(f"the column {column!r} must be a list of messages or a text, not {messages!r:.60}.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise record.error(f"message {number} of the column {column!r} has no role.")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise record.error(f"message {number} of the column {column!r} has no text as its content.")
    return [message | {"content": message.get("content") or ""} for message in messages]


def checked_text(record: Record, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise record.error("the text holds half of a surrogate pair, which is no character.") from None
    return text


def _mapping(record: Record, column: str) -> dict[str, Any]:
    value = record.columns.get(column) or {}
    if not isinstance(value, dict):
        raise record.error(f"the column {column!r} must be an object, not {type(value).__name__}.")
    return value
