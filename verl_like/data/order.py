"""Which rows come next. The order follows from the seed and the epoch, so a position is all there is to save."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True, order=True)
class Position:
    epoch: int = 0
    offset: int = 0  # rows of this epoch that have been taken


@dataclass(frozen=True)
class Order:
    rows: int
    seed: int
    shuffle: bool

    def take(self, position: Position, count: int) -> tuple[list[int], Position]:
        """The next `count` rows. The tail of an epoch that has fewer is dropped."""
        if position.offset + count > self.rows:
            position = Position(position.epoch + 1)
        end = position.offset + count
        rows = _rows_of_epoch(self, position.epoch)[position.offset : end]
        return rows.tolist(), Position(position.epoch, end)


@lru_cache(maxsize=1)
def _rows_of_epoch(order: Order, epoch: int) -> np.ndarray:
    if not order.shuffle:
        return np.arange(order.rows)
    return np.random.default_rng([order.seed, epoch]).permutation(order.rows)


def subset(rows: int, limit: int, seed: int, shuffle: bool) -> np.ndarray:
    """At most `limit` of the row numbers, ascending; a negative limit keeps all."""
    if limit < 0 or limit >= rows:
        return np.arange(rows)
    if not shuffle:
        return np.arange(limit)
    return np.sort(np.random.default_rng(seed).choice(rows, limit, replace=False))
