"""Packed attention on our own kernels, as operators that autograd and torch.compile know."""

from typing import Any

import torch
from torch import Tensor

from verl_like.batch import offsets_of, spans

TILE = 128
HEAD_DIMS = (64, 128)


def tile_tables(lengths: Tensor, prefix_starts: Tensor, prefix_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each segment in tiles: once for their queries and once for their keys, each time with the most work first.

    A row holds where the tile starts, where its segment starts and ends, where the segment's prefix starts and ends,
    and its reach: the end of the last segment that sees it. Segments with one prefix must follow that prefix directly.
    """
    offsets = offsets_of(lengths)
    starts = offsets[:-1]
    ends = offsets[1:]
    has_prefix = prefix_lengths > 0
    prefix_segments = torch.searchsorted(starts, prefix_starts[has_prefix])
    reaches = ends.scatter_reduce(0, prefix_segments, ends[has_prefix], "amax")
    segment_rows = torch.stack([starts, starts, ends, prefix_starts, prefix_starts + prefix_lengths, reaches], 1)

    tile_counts = (lengths + TILE - 1) // TILE
    table = segment_rows.repeat_interleave(tile_counts, 0)
    index_in_segment = spans(torch.zeros_like(tile_counts), tile_counts)
    table[:, 0] += TILE * index_in_segment
    table = torch.cat([table, torch.zeros_like(table[:1])]).int()  # a table of one row would be compiled separately

    tile_start, start, _, prefix_start, prefix_end, reach = table.T
    keys_seen = tile_start - start + prefix_end - prefix_start
    seen_by_queries = reach - tile_start
    return table[keys_seen.argsort(descending=True)], table[seen_by_queries.argsort(descending=True)]


@torch.library.custom_op("verl_like::tiled_attention", mutates_args=())
def tiled_attention(
    query: Tensor, key: Tensor, value: Tensor, query_tiles: Tensor, key_tiles: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """[tokens, heads, dim] each. Returns the output, and what the backward pass needs besides."""
    from verl_like.models import attention_kernels

    return attention_kernels.forward(query, key, value, query_tiles, TILE, scale)


@tiled_attention.register_fake
def _(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    return query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)


@torch.library.custom_op("verl_like::tiled_attention_backward", mutates_args=())
def _gradients_by_head(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_tiles: Tensor,
    key_tiles: Tensor,
    output: Tensor,
    masses: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from verl_like.models import attention_kernels

    tiles = (query_tiles, key_tiles)
    return attention_kernels.backward(upstream, (query, key, value), output, masses, tiles, TILE, scale)


@_gradients_by_head.register_fake
def _(upstream: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(upstream.new_empty(upstream.shape) for _ in range(3))


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    kv_heads = saved[1].shape[1]
    for_query, for_key, for_value = _gradients_by_head(upstream, *saved, ctx.scale)
    # The kernel gives one gradient for each query head. Those that share a key-value head add up.
    for_key = for_key.unflatten(1, (kv_heads, -1)).sum(2)
    for_value = for_value.unflatten(1, (kv_heads, -1)).sum(2)
    return for_query, for_key, for_value, None, None, None


tiled_attention.register_autograd(_backward, setup_context=_keep_for_backward)
