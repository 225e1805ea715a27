"""Token columns that take no memory of their own until they are read. They are internal to `Batch`.

A step's batch may have tens of millions of tokens. In these forms, selecting some of its responses copies no token.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rows:
    """One array for each response. The arrays may be shared with others, and are never written to."""

    arrays: Sequence[np.ndarray]
    dtype: DTypeLike = np.float32  # of the joined column

    @classmethod
    def filled(cls, lengths: Sequence[int], value: float, dtype: DTypeLike = np.float32) -> "Rows":
        """The same value on every token. All rows are views of one array."""
        longest = np.full(max(lengths, default=0), value, dtype)
        return cls([longest[:length] for length in lengths], dtype)

    @classmethod
    def views(cls, column: np.ndarray, offsets: Sequence[int]) -> "Rows":
        return cls([column[start:end] for start, end in pairwise(offsets)], column.dtype)

    def select(self, samples: Tensor) -> "Rows":
        return Rows([self.arrays[sample] for sample in samples.tolist()], self.dtype)

    def concatenated(self) -> np.ndarray:
        if not self.arrays:
            return np.empty(0, self.dtype)
        return np.concatenate(self.arrays, dtype=self.dtype, casting="unsafe")

    def tensor(self, batch: Any) -> Tensor:
        return torch.from_numpy(self.concatenated())

    def for_sending(self) -> "Rows":
        """As one array, which Ray copies straight into its store. The result can be joined, but not selected from."""
        return Rows([self.concatenated()], self.dtype)


@dataclass(frozen=True, eq=False)
class PerResponse:
    """One value for each response, and the function that lays such values out over a batch's tokens."""

    values: Tensor  # [N]
    lay_out: Callable[[Any, Tensor], Tensor]  # (batch, [N]) to [T], such as `Batch.spread`

    def select(self, samples: Tensor) -> "PerResponse":
        return PerResponse(self.values[samples], self.lay_out)

    def tensor(self, batch: Any) -> Tensor:
        return self.lay_out(batch, self.values)

    def for_sending(self) -> "PerResponse":
        return self


@dataclass(frozen=True, eq=False)
class Computed:
    """A function of other columns that looks at one response at a time. So a rank can compute its own part."""

    function: Callable[[Any], Tensor]  # a joined batch with the `inputs`, to [T]
    inputs: Mapping[str, "Deferred"]

    def select(self, samples: Tensor) -> "Computed":
        return Computed(self.function, {name: column.select(samples) for name, column in self.inputs.items()})

    def tensor(self, batch: Any) -> Tensor:
        return self.function(batch.keep(()).with_tokens(**self.inputs).joined())

    def for_sending(self) -> "Computed":
        return Computed(self.function, {name: column.for_sending() for name, column in self.inputs.items()})


Deferred = Rows | PerResponse | Computed


class RowWriter:
    """Collects a column slice by slice.

    It takes all its memory at once: results that were kept among each slice's temporaries would fragment the heap.
    """

    def __init__(self, offsets: Tensor, dtype: DTypeLike = np.float32) -> None:
        self._offsets = offsets.tolist()
        self._column = np.empty(self._offsets[-1], dtype)
        self._written = 0

    def append(self, per_token: Tensor) -> None:
        end = self._written + len(per_token)
        torch.from_numpy(self._column[self._written : end]).copy_(per_token.detach())
        self._written = end

    def rows(self) -> Rows:
        assert self._written == len(self._column)
        return Rows.views(self._column, self._offsets)
