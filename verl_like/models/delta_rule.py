"""The short convolution and the gated delta rule in plain torch, for any device and type.

Each head keeps a state S of [key dim, value dim]. A token lets S decay, moves what S holds under its key towards its
value, and reads S with its query.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.models.delta_layer import DeltaHeads

CHUNK = 64  # tokens between two states that are formed
NORM_EPSILON = 1e-6


def convolved(windows: Tensor, weight: Tensor, heads: DeltaHeads) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values in float32, from each token's inputs as [tokens, taps, channels], the oldest first."""
    sums = (windows.float() * weight[:, 0].T.float()).sum(1)
    query, key, value = heads.split(F.silu(sums))
    return _unit(query), _unit(key), value


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()


def one_token(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor
) -> tuple[Tensor, Tensor]:
    """The definition, for one token of each of several sequences. Returns the outputs and the new states."""
    query, key = _for_each_value_head(query, key, value)
    states = states * log_decay.exp()[..., None, None]
    held = (states * key[..., None]).sum(-2)
    change = strength[..., None] * (value - held)
    states = states + key[..., None] * change[..., None, :]
    return (states * query[..., None]).sum(-2), states


def one_sequence(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for all tokens of one sequence, a chunk at a time. Returns the outputs and the last state."""
    query, key = _for_each_value_head(query, key, value)
    columns = (query, key, value, log_decay[..., None], strength.float()[..., None])
    outputs = []
    for chunk in zip(*(column.transpose(0, 1).split(CHUNK, 1) for column in columns), strict=True):
        output, state = _one_chunk(state, *chunk)
        outputs.append(output)
    return torch.cat(outputs, 1).transpose(0, 1), state


def _for_each_value_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Also scales the queries."""
    repeats = value.shape[1] // key.shape[1]
    return query.repeat_interleave(repeats, 1) * query.shape[2] ** -0.5, key.repeat_interleave(repeats, 1)


def _one_chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """[heads, tokens, dim] each. Each token's change depends on those before it, which is a triangular system."""
    log_kept = log_decay.cumsum(1)  # of the incoming state, at each token
    kept = log_kept.exp()
    kept_between = (log_kept - log_kept.mT).tril().exp().tril()  # of a column's change, at a row's token
    overlaps = strength * (key @ key.mT) * kept_between
    lone_changes = strength * (value - kept * (key @ state))
    changes = torch.linalg.solve_triangular(overlaps, lone_changes, upper=False, unitriangular=True)
    output = kept * (query @ state) + (query @ key.mT * kept_between) @ changes
    return output, kept[:, -1:] * state + (key.mT * kept_between[:, -1:]) @ changes
