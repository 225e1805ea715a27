"""Cutting one rank's part of a batch into forward passes."""

from torch import Tensor

from verl_like.batch import Batch
from verl_like.dispatch import Piece, pieces


def micro_batches(batch: Batch, max_tokens: int, max_samples: int | None, key_cost: float) -> list[Tensor]:
    """The samples of each micro-batch, the fullest first, so that ranks in lockstep wait little for each other.

    Samples without a trained token are in none. A sample beyond the budget runs alone.
    """
    trained = (batch.policy_lengths > 0).nonzero()[:, 0]
    wanted = batch if len(trained) == len(batch) else batch.keep(()).select(trained)
    bins: list[Piece] = []
    for piece in sorted(pieces(wanted, max_tokens, max_samples, key_cost), key=lambda piece: -piece.cost):
        for other in bins:
            room = max_samples is None or len(other.samples) + len(piece.samples) <= max_samples
            if room and other.cost + piece.cost <= max_tokens:
                other.samples += piece.samples
                other.cost += piece.cost
                break
        else:
            bins.append(piece)
    return [trained[sorted(piece.samples)] for piece in sorted(bins, key=lambda piece: -piece.cost)]


def filler(like: Batch) -> Batch:
    """A micro-batch of weight 0, for a rank that has run out of work but must join the collectives."""
    batch = Batch.from_lists([[0, 0]], [0], [[0, 0]])
    samples = {name: _zeros(len(batch), column) for name, column in like.samples.items() if name not in batch}
    tokens = {name: _zeros(batch.num_tokens, column) for name, column in like.tokens.items() if name not in batch}
    return batch.with_samples(**samples).with_tokens(**tokens)


def _zeros(rows: int, like: Tensor) -> Tensor:
    return like.new_zeros(rows, *like.shape[1:])
