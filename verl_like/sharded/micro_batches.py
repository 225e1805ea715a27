"""Cutting one rank's part of a batch into forward passes."""

from collections.abc import Callable

from torch import Tensor

from verl_like.batch import Batch
from verl_like.dispatch import Piece, balance, pieces


def micro_batches(batch: Batch, max_tokens: int, max_samples: int | None, key_cost: float) -> list[Tensor]:
    """The samples of each micro-batch, the fullest first, so that ranks in lockstep wait little for each other.

    Samples without a trained token are in none. A sample beyond the budget runs alone.
    """
    trained = (batch.policy_lengths > 0).nonzero()[:, 0]
    if len(trained) < len(batch):
        batch = batch.keep(()).select(trained)
    all_pieces = pieces(batch, max_tokens, max_samples, key_cost)

    def fits(cost: float, samples: int) -> bool:
        return cost <= max_tokens and (max_samples is None or samples <= max_samples)

    bins = _first_fit(all_pieces, fits)
    # Even ones are better if they fit: a small last one would leave the device waiting for the host.
    even_bins = _even_bins(all_pieces, len(bins))
    if all(fits(piece.cost, len(piece.samples)) for piece in even_bins):
        bins = even_bins
    return [trained[sorted(piece.samples)] for piece in _costliest_first(bins)]


def _first_fit(all_pieces: list[Piece], fits: Callable[[float, int], bool]) -> list[Piece]:
    """Each piece joins the first bin that has room for it, or else opens a new one."""
    bins: list[Piece] = []
    for piece in _costliest_first(all_pieces):
        for index, content in enumerate(bins):
            if fits(content.cost + piece.cost, len(content.samples) + len(piece.samples)):
                bins[index] = _joined([content, piece])
                break
        else:
            bins.append(piece)
    return bins


def _even_bins(all_pieces: list[Piece], count: int) -> list[Piece]:
    costs = [piece.cost for piece in all_pieces]
    bins = []
    for indices in balance(costs, count):
        bins.append(_joined([all_pieces[index] for index in indices]))
    return bins


def _costliest_first(unordered: list[Piece]) -> list[Piece]:
    return sorted(unordered, key=lambda piece: -piece.cost)


def _joined(parts: list[Piece]) -> Piece:
    samples = [sample for part in parts for sample in part.samples]
    return Piece(samples, sum(part.cost for part in parts))


def filler(like: Batch) -> Batch:
    """A micro-batch of weight 0, for a rank that has run out of work but must join the collectives."""
    batch = Batch.from_lists([[0, 0]], [0], [[0, 0]])
    samples = {name: _zeros(len(batch), column) for name, column in like.samples.items() if name not in batch}
    tokens = {name: _zeros(batch.num_tokens, column) for name, column in like.tokens.items() if name not in batch}
    return batch.with_samples(**samples).with_tokens(**tokens)


def _zeros(rows: int, like: Tensor) -> Tensor:
    return like.new_zeros(rows, *like.shape[1:])
