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
    wanted = batch if len(trained) == len(batch) else batch.keep(()).select(trained)
    cut = pieces(wanted, max_tokens, max_samples, key_cost)

    def fits(cost: float, samples: int) -> bool:
        return cost <= max_tokens and (max_samples is None or samples <= max_samples)

    bins = _first_fit(cut, fits)
    # Even ones are better if they fit: a small last one would leave the device waiting for the host.
    even = [_joined([cut[index] for index in dealt]) for dealt in balance([piece.cost for piece in cut], len(bins))]
    if all(fits(piece.cost, len(piece.samples)) for piece in even):
        bins = even
    return [trained[sorted(piece.samples)] for piece in sorted(bins, key=lambda piece: -piece.cost)]


def _first_fit(cut: list[Piece], fits: Callable[[float, int], bool]) -> list[Piece]:
    bins: list[Piece] = []
    for piece in sorted(cut, key=lambda piece: -piece.cost):
        for index, other in enumerate(bins):
            if fits(other.cost + piece.cost, len(other.samples) + len(piece.samples)):
                bins[index] = _joined([other, piece])
                break
        else:
            bins.append(piece)
    return bins


def _joined(parts: list[Piece]) -> Piece:
    return Piece([sample for part in parts for sample in part.samples], sum(part.cost for part in parts))


def filler(like: Batch) -> Batch:
    """A micro-batch of weight 0, for a rank that has run out of work but must join the collectives."""
    batch = Batch.from_lists([[0, 0]], [0], [[0, 0]])
    samples = {name: _zeros(len(batch), column) for name, column in like.samples.items() if name not in batch}
    tokens = {name: _zeros(batch.num_tokens, column) for name, column in like.tokens.items() if name not in batch}
    return batch.with_samples(**samples).with_tokens(**tokens)


def _zeros(rows: int, like: Tensor) -> Tensor:
    return like.new_zeros(rows, *like.shape[1:])
