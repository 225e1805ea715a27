"""How a worker method's first argument is split over a group's shares, and how the results come back together.

A share is a set of ranks that get the same part: a Ulysses group, or the ranks of one tensor-parallel engine.
"""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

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
    """What a pass over a batch gives: columns that follow its tokens, and totals."""

    tokens: dict[str, Tensor]
    sums: dict[str, float]
    shared: dict[str, float]  # equal on every rank


def balance(costs: Sequence[float], bins: int) -> list[list[int]]:
    """Deal items into bins, the costliest first and each into the emptiest bin. Each bin is in ascending order."""
    heap = [(0.0, index) for index in range(bins)]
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
    found: list[Piece] = []
    prompt_lengths, previous = batch.prompt_lengths.tolist(), -1
    for sample, (group, length) in enumerate(zip(batch.groups.tolist(), batch.lengths.tolist(), strict=True)):
        cost = length + key_cost * prompt_lengths[group]
        if group != previous or found[-1].cost + cost > max_cost or len(found[-1].samples) == max_samples:
            found.append(Piece([], prompt_lengths[group]))
        found[-1].samples.append(sample)
        found[-1].cost += cost
        previous = group
    return found


def by_tokens(*columns: str, all_columns: bool = False) -> Callable[[Batch, int], tuple[list[Batch], Gather]]:
    """Give each share about equally many tokens. The method returns an `Output`.

    Only `columns` are sent, unless `all_columns` is set.
    """

    def split(batch: Batch, shares: int) -> tuple[list[Batch], Gather]:
        if not all_columns:
            batch = batch.keep(columns)
        # Pieces of half a share balance well, and seldom repeat a prompt.
        total = batch.num_tokens + len(batch.prompt_ids)
        longest_prompt = int(batch.prompt_lengths.max()) if len(batch) else 0
        cut = pieces(batch, total if shares == 1 else total / shares / 2 + longest_prompt)
        dealt = balance([piece.cost for piece in cut], shares)
        members = [torch.tensor([s for i in mine for s in cut[i].samples], dtype=torch.int64) for mine in dealt]

        def gather(outputs: list[Output]) -> Output:
            places = torch.cat([batch.token_indices(samples) for samples in members])
            tokens = {name: unscramble([out.tokens[name] for out in outputs], places) for name in outputs[0].tokens}
            sums = {name: sum(out.sums[name] for out in outputs) for name in outputs[0].sums}
            return Output(tokens, sums, outputs[0].shared)

        return [batch.select(samples) for samples in members], gather

    return split


def unscramble(parts: list[Tensor], places: Tensor) -> Tensor:
    """Join `parts`, whose entries belong at `places`."""
    joined = torch.cat(parts)
    return torch.empty_like(joined).index_copy_(0, places.to(joined.device), joined)
