"""What prompts and supervised examples have in common: the length limit, the preflight, the store and the subset."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from verl_like.config.data import DataConfig
from verl_like.data.chats import Chat
from verl_like.data.digest import RowDigest
from verl_like.data.files import Record
from verl_like.data.lengths import Abridged, Cut, abridged, cut_span
from verl_like.data.order import subset
from verl_like.data.preflight import Preflight
from verl_like.data.store import RowStore
from verl_like.data.tokenizer import Tokenizer
from verl_like.data.turns import Rendered
from verl_like.errors import InputError

__all__ = ["Rows", "cut_span"]

log = logging.getLogger(__name__)

Row = TypeVar("Row")


class Rows(ABC, Generic[Row]):
    """The rows of `data.train_files` or `data.val_files`, checked and tokenised before any model loads."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, split: str, limit_key: str) -> None:
        self.key = f"data.{split}_files"
        self.longest = 0
        self.most_images = 0
        self._config = config
        self._tokenizer = tokenizer
        self._split = split
        self._limit_key = limit_key
        self._limit: int = getattr(config, limit_key)
        self._store: RowStore[Row] = RowStore()
        self._digest = RowDigest()
        self._preflight = Preflight(self.key, tokenizer, self._render)
        self._preview = ""
        self._dropped = 0

        self._read()
        most = config.train_max_samples if split == "train" else config.val_max_samples
        self._used = subset(len(self._store), most, config.order_seed, config.shuffle)
        self.digest = self._digest.of_subset(self._used)
        self._report()

    def __len__(self) -> int:
        return len(self._used)

    def __getitem__(self, index: int) -> Row:
        return self._store[int(self._used[index])]

    @abstractmethod
    def _read(self) -> None:
        """Calls `_keep` for each usable row."""

    @abstractmethod
    def _render(self, chat: Chat) -> Rendered: ...

    def _abridged(self, record: Record, text: str) -> Abridged:
        """What must be tokenised of a row's text."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise record.error("the text holds half of a surrogate pair, which is no character.") from None
        return abridged(text, self._limit, self._tokenizer)

    def _cut_to_fit(self, record: Record, ids: list[int], grown: list[list[int]], is_abridged: bool) -> Cut | None:
        """What `ids` must lose to fit once their images have `grown`. None if the row is dropped."""
        growth = sum(len(tokens) - 1 for tokens in grown)
        room = self._limit - growth
        if len(ids) <= room:
            return Cut()
        if self._config.filter_overlong_prompts:
            self._dropped += 1
            return None
        side = self._config.truncation
        start, end = cut_span(len(ids), room, side)
        lost = ids[start:end] if room > 0 else ids
        cuts_an_image = bool(grown) and self._tokenizer.image_id in lost
        if side == "error" or cuts_an_image:
            length = f"{'over ' if is_abridged else ''}{len(ids) + growth} tokens"
            ending = " or data.truncation." if side == "error" else ": truncation would cut an image."
            raise record.error(
                f"it has {length}, and data.{self._limit_key}={self._limit}. "
                f"Raise it, or set data.filter_overlong_prompts=true{ending}"
            )
        self._preflight.note(record, f"data.truncation={side} cuts the text to {self._limit} tokens.")
        return Cut(start, end)

    def _keep(self, row: Row, record: Record, ids: list[int], images: int, trained: Sequence[bool] = ()) -> None:
        """`ids` are all that the model sees. A prompt has no `trained` tokens."""
        if not len(self._store):
            self._preview = self._preflight.preview(record, ids, trained or [False] * len(ids))
        self._store.append(row, record)
        self._digest.add(record.columns)
        self.longest = max(self.longest, len(ids))
        self.most_images = max(self.most_images, images)

    def _report(self) -> None:
        if self._dropped:
            log.info("%s: dropped %d rows of over %d tokens.", self.key, self._dropped, self._limit)
        if not len(self):
            reason = f" within data.{self._limit_key}={self._limit}" if self._dropped else ""
            files = self._config.train_files if self._split == "train" else self._config.val_files
            raise InputError(f"{self.key}={', '.join(files)} has no rows{reason}.")
        if self._split == "train":
            log.info("%s", self._preview)
        self._preflight.report()
