"""Decoding attention in Triton. With few rows, each row's pages are split over several programs (Dao et al., 2023).

The pages that a bundle of rows shares are read first, once for all its rows (Juravsky et al., 2024).
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_like.models.attention import AttentionRule
from verl_like.rollout.native.bundles import MOST_MEMBERS, Bundles
from verl_like.rollout.native.kernels.launch import Limits, let_next_start, limits_of, wait_for_previous

PROGRAMS_PER_MULTIPROCESSOR = 3
MOST_SPLITS = 32
STAGES = 5  # two tiles are then on their way, because the page table takes stages of its own
BUNDLED_HEADS = 64  # of all a bundle's rows, that one program takes
MOST_SHARED_SPLITS = 8


def split_kv_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    scoring: AttentionRule,
    bundles: Bundles | None = None,
) -> Tensor:
    """[rows, heads, dim] in and out. Also stores the new keys and values."""
    rows, heads, dim = query.shape
    _, _, kv_heads, page_tokens, _ = cache.shape
    limits = limits_of(query.device)
    splits = max(1, min(_filling_splits(rows * kv_heads, limits), MOST_SPLITS, table.shape[1] // 2))
    output = query.new_empty(rows, heads, dim)
    parts = output if splits == 1 else query.new_empty(rows, heads, splits, dim, dtype=torch.float32)
    masses = query.new_empty(rows, heads, splits, dtype=torch.float32)
    padded_dim = max(16, triton.next_power_of_2(dim))
    tile, stages = _tiling(page_tokens, padded_dim * query.element_size(), limits)
    group = heads // kv_heads
    inputs = (query, *query.stride(), cache[0], cache[1], table, table.stride(0), scoring.scale)
    settings = {"SOFTCAP": scoring.softcap or 0.0, "PAGE": page_tokens, "DIM": dim, "PADDED_DIM": padded_dim}
    settings |= {"GROUP": group, "TILE": tile, "num_stages": stages, **limits.overlap}

    shared: tuple[Any, ...] = (None, None, None, 0)
    if bundles and stages > 1 and not scoring.window:
        blocks = triton.cdiv(MOST_MEMBERS * group, BUNDLED_HEADS)
        likely_programs = triton.cdiv(rows, MOST_MEMBERS // 2) * kv_heads * blocks
        shared_splits = max(1, min(2 * limits.multiprocessors // likely_programs, MOST_SHARED_SPLITS))
        shared_parts = query.new_empty(rows, heads, shared_splits, dim, dtype=torch.float32)
        shared_masses = query.new_empty(rows, heads, shared_splits, dtype=torch.float32)
        shared = (bundles.shared_pages, shared_parts, shared_masses, shared_splits)
        _attend_shared[(kv_heads, blocks * shared_splits, len(bundles.members))](
            *inputs, bundles.members, *shared, AT_ONCE=BUNDLED_HEADS, **settings
        )
    _attend[(kv_heads, rows, splits)](  # the oldest rows come first, and have the most to read
        *inputs, key, *key.stride(), value, *value.stride(), lengths, parts, masses, *shared,
        WINDOW=scoring.window or 0, PADDED_GROUP=max(16, triton.next_power_of_2(group)),
        num_warps=2 if stages > 1 else 4, **settings,
    )  # fmt: skip
    if splits > 1:
        sizes = {"SPLITS": MOST_SPLITS, "DIM": dim, "PADDED_DIM": padded_dim}
        _merge[(rows * heads,)](parts, masses, output, splits, **sizes, **limits.overlap)
    return output


def _filling_splits(unsplit: int, limits: Limits) -> int:
    """So many splits fill the device with programs once, or else twice."""
    at_once = PROGRAMS_PER_MULTIPROCESSOR * limits.multiprocessors
    if at_once / 2 < unsplit < 0.7 * at_once:
        return 2 * at_once // unsplit
    return at_once // unsplit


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
def _mix_pages(
    q, top, total, mixed, keys, values, pages, start, stop, split, splits, scale,
    SOFTCAP: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Goes on with the softmax, over one split of the positions from `start` to `stop` of this program's kv head."""
    kv_head, kv_heads = tl.program_id(0), tl.num_programs(0)
    dims, offsets = tl.arange(0, q.shape[1]), tl.arange(0, TILE)
    end = tl.cdiv(stop, TILE)
    share = tl.cdiv(end - start // TILE, splits)
    first = start // TILE + split * share
    for index in range(first, tl.minimum(first + share, end)):
        page = tl.load(pages + index // (PAGE // TILE)).to(tl.int64)
        positions = index * TILE + offsets
        visible = (positions >= start) & (positions < stop)
        tile_start = ((page * kv_heads + kv_head) * PAGE + index % (PAGE // TILE) * TILE) * DIM
        source = tile_start + (offsets[:, None] * DIM + dims[None, :])
        k = tl.load(keys + source, visible[:, None] & (dims < DIM)[None, :], 0.0)
        v = tl.load(values + source, visible[:, None] & (dims < DIM)[None, :], 0.0)
        scores = _capped(tl.dot(q, tl.trans(k), input_precision="tf32x3") * scale, SOFTCAP)
        scores = tl.where(visible[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * fading + tl.sum(weights, 1)
        mixed = mixed * fading[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="tf32x3")
        top = new_top
    return top, total, mixed


@triton.jit
def _store_part(parts, masses, part, exists, top, total, mixed, DIM: tl.constexpr):
    dims = tl.arange(0, mixed.shape[1])[None, :]
    total = tl.maximum(total, 1e-30)  # a split without pages
    tl.store(parts + part[:, None] * DIM + dims, mixed / total[:, None], exists[:, None] & (dims < DIM))
    tl.store(masses + part, top + tl.log(total), exists)


@triton.jit(do_not_specialize=["splits"])
def _attend_shared(
    query, q_row, q_head, q_dim, keys, values, table, table_row, scale, members, shared_pages, parts, masses, splits,
    SOFTCAP: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, GROUP: tl.constexpr,
    TILE: tl.constexpr, AT_ONCE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    kv_head, split, bundle = tl.program_id(0), tl.program_id(1) % splits, tl.program_id(2)
    first_row, count = tl.load(members + 2 * bundle), tl.load(members + 2 * bundle + 1)
    stop = tl.load(shared_pages + first_row) * PAGE
    wait_for_previous(OVERLAP)
    if count == 0:
        return
    places = tl.program_id(1) // splits * AT_ONCE + tl.arange(0, AT_ONCE)
    rows, heads, exists = first_row + places // GROUP, kv_head * GROUP + places % GROUP, places < count * GROUP
    dims = tl.arange(0, PADDED_DIM)[None, :]
    q = tl.load(query + (rows * q_row + heads * q_head)[:, None] + dims * q_dim, exists[:, None] & (dims < DIM), 0.0)
    top = tl.full([AT_ONCE], -1e30, tl.float32)
    total = tl.zeros([AT_ONCE], tl.float32)
    mixed = tl.zeros([AT_ONCE, PADDED_DIM], tl.float32)
    pages = table + first_row * table_row
    top, total, mixed = _mix_pages(
        q, top, total, mixed, keys, values, pages, 0, stop, split, splits, scale, SOFTCAP, PAGE, DIM, TILE
    )
    let_next_start(OVERLAP)
    part = (rows * tl.num_programs(0) * GROUP + heads) * splits + split
    _store_part(parts, masses, part, exists, top, total, mixed, DIM)


@triton.jit(do_not_specialize=["shared_splits"])
def _attend(
    query, q_row, q_head, q_dim, keys, values, table, table_row, scale,
    key, k_row, k_head, k_dim, value, v_row, v_head, v_dim, lengths, parts, masses,
    shared_pages, shared_parts, shared_masses, shared_splits,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    kv_head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(0), tl.num_programs(2)
    members, dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)
    heads, exists, in_dim = kv_head * GROUP + members, members < GROUP, dims < DIM
    in_query = exists[:, None] & in_dim[None, :]
    pages = table + row * table_row
    length = tl.load(lengths + row).to(tl.int32)
    last_page = tl.load(pages + length // PAGE).to(tl.int64)
    start = 0
    if WINDOW > 0:
        start = tl.maximum(length - WINDOW + 1, 0)
    if shared_pages is not None:
        start = tl.load(shared_pages + row) * PAGE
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
    head_rows = row * kv_heads * GROUP + heads
    if shared_pages is not None:  # the splits take the results for the shared pages in turn
        for shared_split in range(split, tl.where(start > 0, shared_splits, 0), splits):
            shared = head_rows * shared_splits + shared_split
            mass = tl.load(shared_masses + shared, exists, 0.0)
            result = tl.load(shared_parts + shared[:, None] * DIM + dims[None, :], in_query, 0.0)
            new_top = tl.maximum(top, mass)
            weight, fading = tl.exp(mass - new_top), tl.exp(top - new_top)
            total = total * fading + weight
            mixed = mixed * fading[:, None] + result * weight[:, None]
            top = new_top

    top, total, mixed = _mix_pages(
        q, top, total, mixed, keys, values, pages, start, length, split, splits, scale, SOFTCAP, PAGE, DIM, TILE
    )
    let_next_start(OVERLAP)
    _store_part(parts, masses, head_rows * splits + split, exists, top, total, mixed, DIM)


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
