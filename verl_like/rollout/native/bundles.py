"""Adjacent rows that start with the same pages, as a group does with its prompt. They can read those pages once."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from verl_like.rollout.native.pages import SCRATCH

MOST_MEMBERS = 8


class Bundles(NamedTuple):
    """On the device."""

    members: Tensor  # [bundles, 2]: the first row of each, and how many rows it has; the last ones have none
    shared_pages: Tensor  # [rows]


def find_bundles(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two fields of `Bundles`, for these rows of the page table. A bundle has at least two rows."""
    rows = np.arange(len(table))
    is_shared = (table[1:] == table[:-1]) & (table[1:] != SCRATCH)
    with_previous = np.concatenate([[0], is_shared.cumprod(1).sum(1)])  # leading pages
    group_starts = np.maximum.accumulate(np.where(with_previous > 0, 0, rows))
    is_first = (rows - group_starts) % MOST_MEMBERS == 0
    firsts = rows[is_first]
    counts = np.diff(firsts, append=len(table))
    pages = np.minimum.reduceat(np.where(is_first, table.shape[1], with_previous), firsts)
    pages[counts == 1] = 0
    return np.stack([firsts, counts], 1)[counts > 1], pages.repeat(counts)


def saved_pages(members: np.ndarray, shared_pages: np.ndarray) -> int:
    """How many fewer are read."""
    return int(shared_pages.sum() - shared_pages[members[:, 0]].sum())
