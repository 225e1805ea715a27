"""Who holds which page of the KV cache."""

import numpy as np

SCRATCH = 0  # the page that padding rows write to, and their row of the recurrent states
PREFIX_STATE = 1  # the row with the states after the last prefix, for the rest of a group that was admitted in part
FIRST_STATE = 2  # each slot has one row from here on


class Pages:
    """Pages are counted by their holders, so that a group can share its prompt's."""

    def __init__(self, count: int) -> None:
        self._holders = np.zeros(count, np.int32)
        # A stack, of which the first `available` entries count.
        self._free = np.arange(count - 1, SCRATCH, -1, dtype=np.int32)
        self.available = count - 1

    def take(self, count: int) -> np.ndarray:
        assert count <= self.available
        self.available -= count
        taken = self._free[self.available : self.available + count].copy()
        self._holders[taken] = 1
        return taken

    def share(self, pages: np.ndarray) -> None:
        self._holders[pages] += 1

    def release(self, pages: np.ndarray) -> None:
        """`pages` are distinct."""
        self._holders[pages] -= 1
        freed = pages[self._holders[pages] == 0]
        self._free[self.available : self.available + len(freed)] = freed
        self.available += len(freed)
