"""Loss aggregation as one weight per token.

The weights are computed on the whole mini-batch, before it is split. Any split then adds up to the same loss.
"""

import torch
from torch import Tensor

from verl_like.batch import Batch


def loss_weights(mini_batch: Batch, mode: str, scale: float = 1.0) -> Tensor:
    """[T]. `scale` is the divisor of `seq-mean-token-sum-norm`."""
    lengths = mini_batch.policy_lengths.double()
    tokens, responses = lengths.sum().clamp(min=1), (lengths > 0).sum().clamp(min=1)
    divisor = {
        "token-mean": tokens,
        "token-sum": torch.ones(()),
        "seq-mean-token-sum": responses,
        "seq-mean-token-mean": responses * lengths.clamp(min=1),
        "seq-mean-token-sum-norm": responses * scale,
    }[mode]
    return mini_batch.spread(torch.ones_like(lengths) / divisor).float()
