"""Decoding attention in Triton. With few rows, each row's pages are split over several programs (Dao et al., 2023)."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_like.models.attention import AttentionRule
from verl_like.rollout.native.kernels.launch import Limits, let_next_start, limits_of, wait_for_previous

PROGRAMS_PER_MULTIPROCESSOR = 3
MOST_SPLITS = 32
STAGES = 5  # two tiles are then on their way, because the page table takes stages of its own


def split_kv_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scoring: AttentionRule
) -> Tensor:
    """[rows, heads, dim] in and out. Also stores the new keys and values."""
    rows, heads, dim = query.shape
    _, _, kv_heads, page_tokens, _ = cache.shape
    limits = limits_of(query.device)
    programs = PROGRAMS_PER_MULTIPROCESSOR * limits.multiprocessors
    splits = max(1, min(programs // (rows * kv_heads), MOST_SPLITS, table.shape[1] // 2))
    output = query.new_empty(rows, heads, dim)
    parts = output if splits == 1 else query.new_empty(rows, heads, splits, dim, dtype=torch.float32)
    masses = query.new_empty(rows, heads, splits, dtype=torch.float32)
    padded_dim = max(16, triton.next_power_of_2(dim))
    tile, stages = _tiling(page_tokens, padded_dim * query.element_size(), limits)
    _attend[(rows, kv_heads, splits)](
        query, key, value, cache[0], cache[1], table, lengths, parts, masses,
        *query.stride(), *key.stride(), *value.stride(), table.stride(0), scoring.scale,
        WINDOW=scoring.window or 0, SOFTCAP=scoring.softcap or 0.0, PAGE=page_tokens, DIM=dim, PADDED_DIM=padded_dim,
        GROUP=heads // kv_heads, PADDED_GROUP=max(16, triton.next_power_of_2(heads // kv_heads)),
        TILE=tile, num_warps=2 if stages > 1 else 4, num_stages=stages, **limits.overlap,
    )  # fmt: skip
    if splits > 1:
        sizes = {"SPLITS": MOST_SPLITS, "DIM": dim, "PADDED_DIM": padded_dim}
        _merge[(rows * heads,)](parts, masses, output, splits, **sizes, **limits.overlap)
    return output


def _tiling(page_tokens: int, key_bytes: int, limits: Limits) -> tuple[int, int]:
    """Tokens that are read at once, and stages. Keys and values of each stage must fit into shared memory."""
    stages = STAGES if key_bytes <= 256 and limits.capability >= 8 else 1
    room = limits.shared_bytes - 2 * 16 * key_bytes  # the queries and the result also pass through it
    tile = page_tokens
    while tile > 16 and min(stages + 1, 3) * 2 * tile * key_bytes > room:
        tile //= 2
    return tile, stages


@triton.jit
def _capped(scores, SOFTCAP: tl.constexpr):
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
    return scores


@triton.jit
def _attend(
    query, key, value, keys, values, table, lengths, parts, masses,
    q_row, q_head, q_dim, k_row, k_head, k_dim, v_row, v_head, v_dim, table_row, scale,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(1), tl.num_programs(2)
    members, dims, offsets = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM), tl.arange(0, TILE)
    heads, in_dim = kv_head * GROUP + members, dims < DIM
    in_query = (members < GROUP)[:, None] & in_dim[None, :]
    length = tl.load(lengths + row).to(tl.int32)
    last_page = tl.load(table + row * table_row + length // PAGE).to(tl.int64)
    wait_for_previous(OVERLAP)
    q = tl.load(query + row * q_row + heads[:, None] * q_head + dims[None, :] * q_dim, in_query, 0.0)

    top = tl.full([PADDED_GROUP], -1e30, tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    mixed = tl.zeros([PADDED_GROUP, PADDED_DIM], tl.float32)
    if split == 0:  # it stores the new token, and attends to it without reading it back
        k_new = tl.load(key + row * k_row + kv_head * k_head + dims * k_dim, in_dim, 0.0)
        v_new = tl.load(value + row * v_row + kv_head * v_head + dims * v_dim, in_dim, 0.0)
        target = ((last_page * kv_heads + kv_head) * PAGE + length % PAGE) * DIM + dims
        tl.store(keys + target, k_new, in_dim)
        tl.store(values + target, v_new, in_dim)
        top = _capped(tl.sum(q.to(tl.float32) * k_new.to(tl.float32)[None, :], 1) * scale, SOFTCAP)
        total += 1.0
        mixed += v_new.to(tl.float32)[None, :]

    start = 0
    if WINDOW > 0:
        start = tl.maximum(length - WINDOW + 1, 0)
    end = tl.cdiv(length, TILE)
    share = tl.cdiv(end - start // TILE, splits)
    first = start // TILE + split * share
    for index in range(first, tl.minimum(first + share, end)):
        page = tl.load(table + row * table_row + index // (PAGE // TILE)).to(tl.int64)
        positions = index * TILE + offsets
        visible = (positions >= start) & (positions < length)
        tile_start = ((page * kv_heads + kv_head) * PAGE + index % (PAGE // TILE) * TILE) * DIM
        source = tile_start + (offsets[:, None] * DIM + dims[None, :])
        k = tl.load(keys + source, visible[:, None] & in_dim[None, :], 0.0)
        v = tl.load(values + source, visible[:, None] & in_dim[None, :], 0.0)
        scores = _capped(tl.dot(q, tl.trans(k), input_precision="tf32x3") * scale, SOFTCAP)
        scores = tl.where(visible[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * fading + tl.sum(weights, 1)
        mixed = mixed * fading[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="tf32x3")
        top = new_top

    let_next_start(OVERLAP)
    total = tl.maximum(total, 1e-30)  # a split without pages
    part = (row * kv_heads * GROUP + heads) * splits + split
    tl.store(parts + part[:, None] * DIM + dims[None, :], mixed / total[:, None], in_query)
    tl.store(masses + part, top + tl.log(total), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts, masses, output, splits,
    SPLITS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAP)
    wait_for_previous(OVERLAP)
    head, each, dims = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, PADDED_DIM)
    mass = tl.load(masses + head * splits + each, each < splits, float("-inf"))
    weights = tl.exp(mass - tl.max(mass, 0))
    present = (each < splits)[:, None] & (dims < DIM)[None, :]
    part = tl.load(parts + (head * splits + each[:, None]) * DIM + dims[None, :], present, 0.0)
    tl.store(output + head * DIM + dims, tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0), dims < DIM)
