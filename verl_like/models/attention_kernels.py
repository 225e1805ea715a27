"""FlashAttention (Dao, 2023) for packed groups, in Triton. A response reads its prompt's keys where they lie.

A program takes some rows of a tile for one head; `tile_tables` lists the tiles. Scores are kept in units of log 2.
The rows that it passes over come through Hopper's copy engine, which takes no mask: foreign rows get a weight of 0.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(1.4426950408889634)


class Blocks(NamedTuple):
    own: int  # rows of a program
    others: int  # rows that it reads in one step
    warps: int
    stages: int


# By the width of a head, as measured on an H200.
FORWARD = {64: Blocks(64, 64, 4, 2), 128: Blocks(64, 64, 4, 3)}
QUERY_GRADIENT = {64: Blocks(64, 64, 4, 3), 128: Blocks(128, 64, 8, 3)}
KEY_GRADIENT = {64: Blocks(128, 32, 4, 4), 128: Blocks(64, 64, 4, 2)}


def forward(query: Tensor, key: Tensor, value: Tensor, tiles: Tensor, tile: int, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp as [heads, tokens]."""
    query, key, value = map(_with_whole_rows, (query, key, value))
    tokens, heads, dim = query.shape
    output = query.new_empty(query.shape)
    masses = query.new_empty(heads, tokens, dtype=torch.float32)
    launch = _Launch(tiles, tile, heads, key.shape[1], scale)
    launch(_forward, FORWARD[dim], (key, value), query, query.stride(0), output, masses)
    return output, masses


def backward(
    upstream: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    output: Tensor,
    masses: Tensor,
    tiles: tuple[Tensor, Tensor],
    tile: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of queries, keys and values, each for every query head."""
    query, key, value = map(_with_whole_rows, inputs)
    _, heads, dim = query.shape
    upstream = _with_whole_rows(upstream.contiguous())
    for_query, for_key, for_value = (torch.empty_like(output) for _ in range(3))
    means = torch.empty_like(masses)
    by_queries, by_keys = (_Launch(table, tile, heads, key.shape[1], scale) for table in tiles)
    queries = (query, query.stride(0), upstream, output)
    by_queries(_query_gradient, QUERY_GRADIENT[dim], (key, value), *queries, masses, means, for_query)
    keys = (key, key.stride(0), value, value.stride(0))
    by_keys(_key_gradient, KEY_GRADIENT[dim], (query, upstream), *keys, masses, means, for_key, for_value)
    return for_query, for_key, for_value


def _with_whole_rows(heads: Tensor) -> Tensor:
    """A token's heads lie side by side, from an address that the copy engine accepts."""
    is_aligned = heads.data_ptr() % 16 == 0 and heads.stride(0) * heads.element_size() % 16 == 0
    if is_aligned and heads[0].is_contiguous():
        return heads
    return heads.clone(memory_format=torch.contiguous_format)


class _Launch(NamedTuple):
    tiles: Tensor
    tile: int
    heads: int
    kv_heads: int
    scale: float

    def __call__(self, kernel: Any, blocks: Blocks, passed_over: tuple[Tensor, Tensor], *further: Any) -> None:
        tokens, _, dim = passed_over[0].shape
        descriptors = [
            TensorDescriptor(part, [tokens, part.shape[1] * dim], [part.stride(0), 1], [blocks.others, dim])
            for part in passed_over
        ]
        parts = self.tile // blocks.own
        kernel[(len(self.tiles) * parts * self.heads,)](
            self.tiles, tokens, self.scale, *descriptors, *further,
            HEADS=self.heads, GROUP=self.heads // self.kv_heads, DIM=dim, PARTS=parts,
            OWN=blocks.own, OTHERS=blocks.others, num_warps=blocks.warps, num_stages=blocks.stages,
        )  # fmt: skip


@triton.jit
def _own_rows(tiles, HEADS: tl.constexpr, PARTS: tl.constexpr, OWN: tl.constexpr):
    """This program's entry of the table, its head, its first row, and the end of its segment."""
    program = tl.program_id(0)
    entry = tiles + program // (HEADS * PARTS) * 6
    first = tl.load(entry) + program // HEADS % PARTS * OWN
    return entry, program % HEADS, first, tl.load(entry + 2)


@triton.jit
def _pointers(head_start, stride, first, COUNT: tl.constexpr, DIM: tl.constexpr):
    within = tl.arange(0, COUNT)[:, None] * stride + tl.arange(0, DIM)[None, :]
    return head_start + tl.cast(first, tl.int64) * stride + within


@triton.jit
def _read(head_start, stride, first, end, COUNT: tl.constexpr, DIM: tl.constexpr):
    """[COUNT, DIM]. Rows from `end` on are 0."""
    inside = first + tl.arange(0, COUNT) < end
    return tl.load(_pointers(head_start, stride, first, COUNT, DIM), inside[:, None], 0.0)


@triton.jit
def _write(head_start, stride, first, end, values):
    inside = first + tl.arange(0, values.shape[0]) < end
    tl.store(_pointers(head_start, stride, first, values.shape[0], values.shape[1]), values, inside[:, None])


@triton.jit
def _key_blocks(entry, first, end, OWN: tl.constexpr, OTHERS: tl.constexpr):
    """Queries see two runs of keys: the prefix, and their own segment. Each run has whole blocks and then an edge.

    For the whole blocks, and then for the edges: how many steps the prefix takes, and how many both runs take.
    """
    prefix_length = tl.load(entry + 4) - tl.load(entry + 3)
    prefix_wholes = prefix_length // OTHERS
    prefix_edges = tl.cdiv(prefix_length, OTHERS) - prefix_wholes
    own_wholes = (first - tl.load(entry + 1)) // OTHERS
    own_edges = tl.cdiv(tl.minimum(first + OWN, end) - tl.load(entry + 1), OTHERS) - own_wholes
    return prefix_wholes, prefix_wholes + own_wholes, prefix_edges, prefix_edges + own_edges


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    tiles, tokens, scale, keys, values, query, q_row, output, masses,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, OWN: tl.constexpr,
    OTHERS: tl.constexpr,
):  # fmt: skip
    entry, head, first, end = _own_rows(tiles, HEADS, PARTS, OWN)
    if first >= end:
        return
    start, prefix_start, prefix_end = tl.load(entry + 1), tl.load(entry + 3), tl.load(entry + 4)
    prefix_wholes, wholes, prefix_edges, edges = _key_blocks(entry, first, end, OWN, OTHERS)
    rows = first + tl.arange(0, OWN)
    q = _read(query + head * DIM, q_row, first, end, OWN, DIM)
    channel = head // GROUP * DIM
    top = tl.full([OWN], float("-inf"), tl.float32)
    total = tl.zeros([OWN], tl.float32)
    mixed = tl.zeros([OWN, DIM], tl.float32)
    for step in range(wholes):
        at = step * OTHERS + tl.where(step < prefix_wholes, prefix_start, start - prefix_wholes * OTHERS)
        scores = tl.dot(q, tl.trans(keys.load([at, channel])))
        v = values.load([at, channel])
        top, total, mixed = _mix(top, total, mixed, scores, scale * LOG2_E, v)
    for step in range(edges):
        own_at = start + (wholes - prefix_wholes + step - prefix_edges) * OTHERS
        at = tl.where(step < prefix_edges, prefix_start + prefix_wholes * OTHERS, own_at)
        stop = tl.where(step < prefix_edges, prefix_end, end)
        columns = (at + tl.arange(0, OTHERS))[None, :]
        scores = tl.dot(q, tl.trans(keys.load([at, channel])))
        scores = tl.where((columns < stop) & (columns <= rows[:, None]), scores, float("-inf"))
        top, total, mixed = _mix(top, total, mixed, scores, scale * LOG2_E, values.load([at, channel]))
    _write(output + head * DIM, HEADS * DIM, first, end, mixed / total[:, None])
    tl.store(masses + head * tokens + rows, top + tl.log2(total), rows < end)


@triton.jit
def _mix(top, total, mixed, scores, scale, v):
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    fading = tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None])
    return new_top, total * fading + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["tokens"])
def _query_gradient(
    tiles, tokens, scale, keys, values, query, q_row, upstream, output, masses, means, for_query,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, OWN: tl.constexpr,
    OTHERS: tl.constexpr,
):  # fmt: skip
    """Also fills `means`: for each query, the mean of its weights' gradients under those weights."""
    entry, head, first, end = _own_rows(tiles, HEADS, PARTS, OWN)
    if first >= end:
        return
    start, prefix_start, prefix_end = tl.load(entry + 1), tl.load(entry + 3), tl.load(entry + 4)
    prefix_wholes, wholes, prefix_edges, edges = _key_blocks(entry, first, end, OWN, OTHERS)
    rows = first + tl.arange(0, OWN)
    q = _read(query + head * DIM, q_row, first, end, OWN, DIM)
    channel = head // GROUP * DIM
    for_output = _read(upstream + head * DIM, HEADS * DIM, first, end, OWN, DIM)
    mixed = _read(output + head * DIM, HEADS * DIM, first, end, OWN, DIM)
    mean = tl.sum(for_output.to(tl.float32) * mixed.to(tl.float32), 1)
    tl.store(means + head * tokens + rows, mean, rows < end)
    mass = tl.load(masses + head * tokens + rows, rows < end, 0.0)
    gradient = tl.zeros([OWN, DIM], tl.float32)
    for step in range(wholes):
        at = step * OTHERS + tl.where(step < prefix_wholes, prefix_start, start - prefix_wholes * OTHERS)
        k = keys.load([at, channel])
        v = values.load([at, channel])
        weights = tl.exp2(tl.dot(q, tl.trans(k)) * (scale * LOG2_E) - mass[:, None])
        for_scores = weights * (tl.dot(for_output, tl.trans(v)) - mean[:, None])
        gradient = tl.dot(for_scores.to(k.dtype), k, gradient)
    for step in range(edges):
        own_at = start + (wholes - prefix_wholes + step - prefix_edges) * OTHERS
        at = tl.where(step < prefix_edges, prefix_start + prefix_wholes * OTHERS, own_at)
        stop = tl.where(step < prefix_edges, prefix_end, end)
        columns = (at + tl.arange(0, OTHERS))[None, :]
        k = keys.load([at, channel])
        v = values.load([at, channel])
        weights = tl.exp2(tl.dot(q, tl.trans(k)) * (scale * LOG2_E) - mass[:, None])
        weights = tl.where((columns < stop) & (columns <= rows[:, None]), weights, 0.0)
        for_scores = weights * (tl.dot(for_output, tl.trans(v)) - mean[:, None])
        gradient = tl.dot(for_scores.to(k.dtype), k, gradient)
    _write(for_query + head * DIM, HEADS * DIM, first, end, gradient * scale)


@triton.jit(do_not_specialize=["tokens"])
def _key_gradient(
    tiles, tokens, scale, queries, upstreams, key, k_row, value, v_row, masses, means, for_key, for_value,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, OWN: tl.constexpr,
    OTHERS: tl.constexpr,
):  # fmt: skip
    """A key is seen by every query from itself to its segment's `reach`. Scores are transposed: keys by queries."""
    entry, head, first, end = _own_rows(tiles, HEADS, PARTS, OWN)
    if first >= end:
        return
    reach = tl.load(entry + 5)
    rows = first + tl.arange(0, OWN)
    k = _read(key + head // GROUP * DIM, k_row, first, end, OWN, DIM)
    v = _read(value + head // GROUP * DIM, v_row, first, end, OWN, DIM)
    of_key = tl.zeros([OWN, DIM], tl.float32)
    of_value = tl.zeros([OWN, DIM], tl.float32)
    diagonal_end = tl.minimum(first + tl.cdiv(OWN, OTHERS) * OTHERS, reach)
    for diagonal in tl.static_range(2):
        for at in range(first if diagonal else diagonal_end, diagonal_end if diagonal else reach, OTHERS):
            columns = at + tl.arange(0, OTHERS)
            q = queries.load([at, head * DIM])
            for_output = upstreams.load([at, head * DIM])
            mass = tl.load(masses + head * tokens + columns, columns < reach, float("inf"))
            mean = tl.load(means + head * tokens + columns, columns < reach, 0.0)
            weights = tl.exp2(tl.dot(k, tl.trans(q)) * (scale * LOG2_E) - mass[None, :])
            if diagonal:
                weights = tl.where(rows[:, None] <= columns[None, :], weights, 0.0)
            of_value = tl.dot(weights.to(v.dtype), for_output, of_value)
            for_scores = weights * (tl.dot(v, tl.trans(for_output)) - mean[None, :])
            of_key = tl.dot(for_scores.to(k.dtype), q, of_key)
    _write(for_key + head * DIM, HEADS * DIM, first, end, of_key * scale)
    _write(for_value + head * DIM, HEADS * DIM, first, end, of_value)
