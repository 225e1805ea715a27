"""How a worker method's first argument is split over a group's shares, and how the results come back together.

A share is a set of ranks that get the same part: a Ulysses group, or the ranks of one tensor-parallel engine.
"""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from verl_like.batch import Batch

Method = TypeVar("Method", bound=Callable[..., Any])
Gather = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Dispatch:
    split: Callable[[Any, int], tuple[list[Any], Gather]] | None = None
    """(argument, shares) to one part per share, and the function that joins the shares' results.

    None sends the arguments to every rank and returns the list of all ranks' results.
    """
    aside: bool = False
    """Run beside the other calls, not after them."""


def worker_method(
    split: Callable[[Any, int], tuple[list[Any], Gather]] | None = None, *, aside: bool = False
) -> Callable[[Method], Method]:
    """Make a method callable through a worker group. A generator's items reach the driver as they are made."""

    def mark(method: Method) -> Method:
        method.dispatch = Dispatch(split, aside)  # type: ignore[attr-defined]
        return method

    return mark


@dataclass(frozen=True)
class Output:
    """What a pass over a batch gives: columns that follow its tokens or its samples, and totals."""

    tokens: dict[str, Tensor]
    sums: dict[str, float]
    shared: dict[str, float]  # equal on every rank
    samples: dict[str, Tensor] = field(default_factory=dict)
    extras: dict[str, list[np.ndarray]] = field(default_factory=dict)  # internal: one array for each sample

    def __reduce__(self) -> tuple[Any, ...]:
        """Token columns travel as NumPy arrays, which Ray reads straight from its store. A tensor is copied twice."""
        arrays = {name: column.detach().cpu().numpy() for name, column in self.tokens.items()}
        return _received, (arrays, self.sums, self.shared, self.samples, self.extras)


def _received(arrays: dict[str, np.ndarray], *others: Any) -> Output:
    """The store's memory is read-only, so the arrays are copied."""
    return Output({name: torch.from_numpy(array.copy()) for name, array in arrays.items()}, *others)


def balance(costs: Sequence[float], bins: int, loads: Sequence[float] | None = None) -> list[list[int]]:
    """Deal items into bins, the costliest first and each into the emptiest bin. Each bin is in ascending order.

    `loads` is what each bin holds already.
    """
    heap = sorted(zip(loads or [0.0] * bins, range(bins), strict=True))
    members: list[list[int]] = [[] for _ in range(bins)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, index = heap[0]
        heapq.heapreplace(heap, (load + costs[item], index))
        members[index].append(item)
    return [sorted(items) for items in members]


@dataclass
class Piece:
    """Adjacent samples of one group, and the tokens that they cost together with their prompt."""

    samples: list[int]
    cost: float


def pieces(batch: Batch, max_cost: float, max_samples: int | None = None, key_cost: float = 0.0) -> list[Piece]:
    """Whole groups where they fit the limits; a larger group is cut, and each piece pays for the prompt again.

    `key_cost` is what each response pays per prompt token for attending to it.
    """
    prompt_lengths = batch.prompt_lengths.tolist()
    lengths = batch.lengths.tolist()
    result: list[Piece] = []
    previous_group = -1
    for sample, group in enumerate(batch.groups.tolist()):
        cost = lengths[sample] + key_cost * prompt_lengths[group]
        if group != previous_group or result[-1].cost + cost > max_cost or len(result[-1].samples) == max_samples:
            result.append(Piece([], prompt_lengths[group]))
        result[-1].samples.append(sample)
        result[-1].cost += cost
        previous_group = group
    return result


def by_tokens(*columns: str, all_columns: bool = False) -> Callable[[Batch, int], tuple[list[Batch], Gather]]:
    """Give each share about equally many tokens. The method returns an `Output`.

    Only `columns` are sent, unless `all_columns` is set.
    """

    def split(batch: Batch, shares: int) -> tuple[list[Batch], Gather]:
        if not all_columns:
            batch = batch.keep(columns)
        dealt = _dealt_samples(batch, shares)
        parts = [batch.select(samples) for samples in dealt]
        return parts, partial(_gathered, dealt, batch.lengths.tolist())

    return split


def _dealt_samples(batch: Batch, shares: int) -> list[list[int]]:
    """The samples of each share."""
    max_cost: float = batch.num_tokens + len(batch.prompt_ids)
    if shares > 1 and len(batch):  # pieces of half a share balance well, and seldom repeat a prompt
        max_cost = max_cost / shares / 2 + int(batch.prompt_lengths.max())
    all_pieces = pieces(batch, max_cost)
    dealt = []
    for indices in balance([piece.cost for piece in all_pieces], shares):
        dealt.append([sample for index in indices for sample in all_pieces[index].samples])
    return dealt


def _gathered(dealt: list[list[int]], lengths: list[int], outputs: list[Output]) -> Output:
    """One output, in the order of the batch that was split."""
    first = outputs[0]
    one_each = [1] * len(lengths)
    return Output(
        tokens={name: _in_order([out.tokens[name] for out in outputs], dealt, lengths) for name in first.tokens},
        sums={name: sum(out.sums[name] for out in outputs) for name in first.sums},
        shared=first.shared,
        samples={name: _in_order([out.samples[name] for out in outputs], dealt, one_each) for name in first.samples},
        extras={name: _arrays_in_order([out.extras[name] for out in outputs], dealt) for name in first.extras},
    )


def _arrays_in_order(of_shares: list[list[np.ndarray]], dealt: list[list[int]]) -> list[np.ndarray]:
    by_sample = dict(zip(chain(*dealt), chain(*of_shares), strict=True))
    return [by_sample[sample] for sample in range(len(by_sample))]


def _in_order(columns: list[Tensor], dealt: list[list[int]], sizes: list[int]) -> Tensor:
    """Join the shares' `columns`, in which sample `i` has `sizes[i]` entries."""
    if len(columns) == 1 or not sizes:
        return columns[0]
    entries: dict[int, Tensor] = {}
    for column, samples in zip(columns, dealt, strict=True):
        if samples:
            entries.update(zip(samples, column.split([sizes[sample] for sample in samples]), strict=True))
    return torch.cat([entries[sample] for sample in range(len(sizes))])
