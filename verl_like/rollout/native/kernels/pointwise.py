"""All that lies between two matrix products of a block, as one kernel each.

A `sliced` argument is the result of `project`.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from verl_like.rollout.native.kernels.launch import let_next_start, limits_of, wait_for_previous

GATES_AT_ONCE = 1024
HEADS_AT_ONCE = 8


@dataclass(frozen=True)
class HeadRule:
    """What one layer does to its projected queries, keys and values."""

    heads: int
    kv_heads: int
    bias: Tensor | None
    query_norm: Tensor | None
    key_norm: Tensor | None
    epsilon: float
    rotations: Tensor  # [positions, head_dim]: the cosines, then the sines


def add_and_norm(residual: Tensor, sliced: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
    """Adds `sliced` to `residual` in place, and returns the RMS norm of that."""
    rows, width = residual.shape
    normed = residual.new_empty(rows, width)
    padded = triton.next_power_of_2(width)
    _add_and_norm[(rows,)](
        residual, sliced, weight, normed, rows, epsilon,
        SLICES=0 if sliced is None else len(sliced), WIDTH=width, PADDED=padded,
        num_warps=max(4, min(padded // 256, 16)), **limits_of(residual.device).overlap,
    )  # fmt: skip
    return normed


def gated(both: Tensor) -> Tensor:
    """SiLU of each row's first half, times its second half."""
    rows = len(both)
    width = both.shape[1] // 2
    result = both.new_empty(rows, width)
    grid = (rows * triton.cdiv(width, GATES_AT_ONCE),)
    _gated[grid](both, result, WIDTH=width, AT_ONCE=GATES_AT_ONCE, **limits_of(both.device).overlap)
    return result


def rotated_heads(sliced: Tensor, positions: Tensor, rule: HeadRule) -> tuple[Tensor, ...]:
    """Queries, keys and values as [rows, heads, dim], after the bias, the heads' norms and the rotary embedding."""
    slices, rows, _ = sliced.shape
    dim = rule.rotations.shape[1]
    counts = [rule.heads, rule.kv_heads, rule.kv_heads]
    result = rule.rotations.new_empty(rows, sum(counts), dim)
    _rotate[(rows, triton.cdiv(sum(counts), HEADS_AT_ONCE))](
        sliced, rule.bias, rule.query_norm, rule.key_norm, rule.rotations, positions, result, rows, rule.epsilon,
        SLICES=slices, HEADS=rule.heads, KV_HEADS=rule.kv_heads, HALF=dim // 2,
        PADDED_HALF=triton.next_power_of_2(dim // 2), AT_ONCE=HEADS_AT_ONCE, **limits_of(sliced.device).overlap,
    )  # fmt: skip
    return result.split(counts, 1)


@triton.jit
def _summed(sliced, places, inside, slice_size, SLICES: tl.constexpr):
    total = tl.load(sliced + places, inside, 0.0).to(tl.float32)
    for index in tl.static_range(1, SLICES):
        total += tl.load(sliced + index * slice_size + places, inside, 0.0)
    return total


@triton.jit(do_not_specialize=["rows"])
def _add_and_norm(
    residual, sliced, weight, normed, rows, epsilon,
    SLICES: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAP)
    column = tl.arange(0, PADDED)
    inside = column < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + column
    scale = tl.load(weight + column, inside, 0.0).to(tl.float32)
    wait_for_previous(OVERLAP)
    hidden = tl.load(residual + places, inside, 0.0).to(tl.float32)
    if SLICES > 0:
        hidden += _summed(sliced, places, inside, rows.to(tl.int64) * WIDTH, SLICES)
        tl.store(residual + places, hidden, inside)
    tl.store(normed + places, hidden * tl.rsqrt(tl.sum(hidden * hidden, 0) / WIDTH + epsilon) * scale, inside)


@triton.jit
def _gated(both, result, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr, OVERLAP: tl.constexpr):
    let_next_start(OVERLAP)
    PIECES: tl.constexpr = (WIDTH + AT_ONCE - 1) // AT_ONCE
    row = (tl.program_id(0) // PIECES).to(tl.int64)
    column = tl.program_id(0) % PIECES * AT_ONCE + tl.arange(0, AT_ONCE)
    inside = column < WIDTH
    wait_for_previous(OVERLAP)
    gate = tl.load(both + row * 2 * WIDTH + column, inside, 0.0).to(tl.float32)
    up = tl.load(both + row * 2 * WIDTH + WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(result + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    sliced, bias, query_norm, key_norm, rotations, positions, result, rows, epsilon,
    SLICES: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
    AT_ONCE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Channel i of a head turns together with channel i + HALF. `first` and `second` are those two halves."""
    let_next_start(OVERLAP)
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * 2 * HALF
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    channel = tl.arange(0, PADDED_HALF)[None, :]
    in_half = channel < HALF
    inside = (head < HEADS + 2 * KV_HEADS) & in_half
    column = head * 2 * HALF + channel
    places = row * WIDTH + column
    is_value = head >= HEADS + KV_HEADS
    rotation = rotations + tl.load(positions + row) * 2 * HALF + channel
    cosine = tl.where(is_value, 1.0, tl.load(rotation, in_half, 0.0).to(tl.float32))
    sine = tl.where(is_value, 0.0, tl.load(rotation + HALF, in_half, 0.0).to(tl.float32))
    wait_for_previous(OVERLAP)

    first = _summed(sliced, places, inside, rows * WIDTH, SLICES)
    second = _summed(sliced, places + HALF, inside, rows * WIDTH, SLICES)
    if bias is not None:
        first += tl.load(bias + column, inside, 0.0)
        second += tl.load(bias + column + HALF, inside, 0.0)
    if query_norm is not None:
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first *= _norm_factor(query_norm, key_norm, channel, in_half, inverse, head < HEADS, is_value)
        second *= _norm_factor(query_norm, key_norm, channel + HALF, in_half, inverse, head < HEADS, is_value)
    tl.store(result + places, first * cosine - second * sine, inside)
    tl.store(result + places + HALF, second * cosine + first * sine, inside)


@triton.jit
def _norm_factor(query_norm, key_norm, channel, inside, inverse, is_query, is_value):
    weight = tl.where(is_query, tl.load(query_norm + channel, inside, 0.0), tl.load(key_norm + channel, inside, 0.0))
    return tl.where(is_value, 1.0, weight.to(tl.float32) * inverse)
