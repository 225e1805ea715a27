"""Ulysses (Jacobs et al., 2023): ranks hold slices of the tokens, and where tokens meet, slices of the heads."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _AllToAll(torch.autograd.Function):
    """Row i of the first axis goes to rank i. The exchange is its own inverse."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        sent = tensor.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


def all_tokens(by_rank: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[ranks, tokens / ranks, ...], which is this rank's tokens of each rank's heads, to [tokens, ...]."""
    return _AllToAll.apply(by_rank, group).flatten(0, 1)


@torch.compiler.disable
def split_heads(query: Tensor, key: Tensor, value: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, ...]:
    """[tokens / ranks, heads, dim] to [tokens, heads / ranks, dim], for all three in one exchange."""
    ranks = group.size()
    # Key-value heads are repeated until the ranks can share them evenly.
    repeats = math.lcm(key.shape[1], ranks) // key.shape[1]
    if repeats > 1:
        key = key.repeat_interleave(repeats, 1)
        value = value.repeat_interleave(repeats, 1)
    parts = [part.unflatten(1, (ranks, -1)).transpose(0, 1) for part in (query, key, value)]
    received = all_tokens(torch.cat(parts, 2), group)
    return received.split([part.shape[2] for part in parts], 1)


@torch.compiler.disable
def split_tokens(output: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[tokens, heads / ranks, dim] to [tokens / ranks, heads, dim]."""
    by_rank = output.unflatten(0, (group.size(), -1))
    received = _AllToAll.apply(by_rank, group)
    return received.transpose(0, 1).flatten(1, 2)


def complete(partial: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Fill in the entries that the other ranks own, which are 0 here. Gradients reach this rank's own entries."""
    whole = partial.detach().clone()
    dist.all_reduce(whole, group=group)
    return partial + (whole - partial.detach())
