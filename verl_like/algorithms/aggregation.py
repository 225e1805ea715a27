"""Loss aggregation as one weight per token.

The weights are computed on the whole mini-batch, before it is split. Any split then adds up to the same loss.
"""

import torch
from torch import Tensor

from verl_like.algorithms.episodes import episode_of_sample, episode_sums
from verl_like.batch import Batch


def response_weights(mini_batch: Batch, mode: str, scale: float = 1.0) -> Tensor:
    """[N]: the weight of each trained token of a response. `scale` is the divisor of `seq-mean-token-sum-norm`.

    An episode of several sequences counts as one response.
    """
    lengths = episode_sums(mini_batch, mini_batch.policy_lengths).double()
    tokens = lengths.sum().clamp(min=1)
    responses = (lengths > 0).sum().clamp(min=1)
    divisors = {
        "token-mean": tokens,
        "token-sum": torch.ones(()),
        "seq-mean-token-sum": responses,
        "seq-mean-token-mean": responses * lengths.clamp(min=1),
        "seq-mean-token-sum-norm": responses * scale,
    }
    weights = torch.ones_like(lengths) / divisors[mode]
    return weights[episode_of_sample(mini_batch)].float()
