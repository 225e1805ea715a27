"""What prompts and supervised examples have in common: the length limit, the store and the subset."""

import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from verl_like.config.data import DataConfig
from verl_like.data.digest import RowDigest
from verl_like.data.files import Record
from verl_like.data.order import subset
from verl_like.data.store import RowStore
from verl_like.data.tokenizer import Messages, Tokenizer
from verl_like.errors import InputError

log = logging.getLogger(__name__)

Row = TypeVar("Row")


class Rows(Generic[Row]):
    """The rows of `data.train_files` or `data.val_files`, checked and tokenised before any model loads."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, split: str, limit_key: str) -> None:
        self._config, self._tokenizer, self._split, self.key = config, tokenizer, split, f"data.{split}_files"
        self._limit, self._limit_key = getattr(config, limit_key), limit_key
        self._store: RowStore[Row] = RowStore()
        self._digest = RowDigest()
        self._dropped = self.longest = self.most_images = 0

    def __len__(self) -> int:
        return len(self._used)

    def __getitem__(self, index: int) -> Row:
        return self._store[int(self._used[index])]

    def _fitted(
        self, record: Record, ids: list[int], grown: list[list[int]]
    ) -> Callable[[list[Any]], list[Any]] | None:
        """The cut that makes `ids` fit once their images have `grown`; None if the row is dropped."""
        room, side = self._limit - sum(len(tokens) - 1 for tokens in grown), self._config.truncation
        if len(ids) <= room:
            return list
        if self._config.filter_overlong_prompts:
            self._dropped += 1
            return None
        start, end = cut_span(len(ids), room, side)
        lost = ids[start:end] if room > 0 else ids
        cuts_an_image = grown and self._tokenizer.image_id in lost
        if side == "error" or cuts_an_image:
            raise record.error(
                f"it has {len(ids) + self._limit - room} tokens, and data.{self._limit_key}={self._limit}. "
                "Raise it, or set data.filter_overlong_prompts=true"
                + (": truncation would cut an image." if side != "error" else " or data.truncation.")
            )
        return lambda tokens: tokens[:start] + tokens[end:]

    def _keep(self, row: Row, record: Record, length: int, images: int) -> None:
        self._store.append(row, record)
        self._digest.add(record.columns)
        self.longest, self.most_images = max(self.longest, length), max(self.most_images, images)

    def _close(self) -> None:
        config, train = self._config, self._split == "train"
        if self._dropped:
            log.info("%s: dropped %d rows of over %d tokens.", self.key, self._dropped, self._limit)
        most = config.train_max_samples if train else config.val_max_samples
        self._used = subset(len(self._store), most, config.order_seed, config.shuffle)
        self.digest = self._digest.of_subset(self._used)
        if not len(self):
            reason = f" within data.{self._limit_key}={self._limit}" if self._dropped else ""
            files = config.train_files if train else config.val_files
            raise InputError(f"{self.key}={', '.join(files)} has no rows{reason}.")


def cut_span(length: int, room: int, side: str) -> tuple[int, int]:
    """The start and end of what a sequence loses on its `left`, in its `middle` or on its right, to fit `room`."""
    start = {"left": 0, "middle": room // 2}.get(side, room)
    return start, start + length - room


def checked_messages(record: Record, column: str) -> Messages:
    messages = record.columns[column]
    if not isinstance(messages, list) or not messages:
        raise record.error(f"the column {column!r} must be a list of messages or a text, not {messages!r:.60}.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str) or not message["role"].strip():
            raise record.error(f"message {number} of the column {column!r} has no role.")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise record.error(f"message {number} of the column {column!r} has no text as its content.")
    return [message | {"role": _role(message["role"]), "content": message.get("content") or ""} for message in messages]


def _role(name: str) -> str:
    """Templates compare the usual roles as they are, and drop or misprint an `Assistant`."""
    usual = name.strip().lower()
    return usual if usual in ("system", "user", "assistant", "tool") else name


def checked_text(record: Record, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise record.error("the text holds half of a surrogate pair, which is no character.") from None
    return text
