"""The norms, the rotary embedding and the gate of a Llama block, with their gradients, in Triton.

Each reads its tensors once, and computes in float32. A norm's weight gets one partial gradient from each program, and
these are added in a fixed order.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

NORM_ROWS = 16  # that one program of the backward pass takes in turn
HEAD_ROWS = 32
GATES_AT_ONCE = 2048


class Rotation(NamedTuple):
    cosines: Tensor  # [tokens, head_dim], with two equal halves
    sines: Tensor
    epsilon: float  # of the heads' norms


def add_and_norm(residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """`residual + update`, and its RMS norm."""
    total = residual if update is None else torch.empty_like(residual)
    normed = torch.empty_like(residual)
    _add_and_norm[(len(residual),)](residual, update, weight, total, normed, epsilon, **_row_settings(residual))
    return total, normed


def norm_gradients(
    total: Tensor, weight: Tensor, epsilon: float, for_total: Tensor, for_normed: Tensor
) -> tuple[Tensor, Tensor]:
    """Of the sum, and of the weight."""
    rows, width = total.shape
    programs = triton.cdiv(rows, NORM_ROWS)
    gradient = torch.empty_like(total)
    partial_gradients = total.new_empty(programs, width, dtype=torch.float32)
    _norm_gradients[(programs,)](
        total, weight, for_total.contiguous(), for_normed.contiguous(), gradient, partial_gradients, rows, epsilon,
        ROWS=NORM_ROWS, **_row_settings(total),
    )  # fmt: skip
    return gradient, partial_gradients.sum(0)


def rotate(heads: Tensor, norm: Tensor | None, rotation: Rotation) -> Tensor:
    """[tokens, heads, dim], after the heads' norm, if there is one, and the rotary embedding."""
    tokens, count, dim = heads.shape
    result = heads.new_empty(heads.shape)
    _rotate[(triton.cdiv(tokens, HEAD_ROWS) * count,)](
        heads, heads.stride(0), norm, *rotation, result, tokens, count, **_head_settings(dim)
    )
    return result


def rotation_gradients(
    heads: Tensor, norm: Tensor | None, rotation: Rotation, upstream: Tensor, gradient: Tensor
) -> Tensor | None:
    """Fills `gradient`, which is laid out like `heads`. Returns that of the norm's weight."""
    tokens, count, dim = heads.shape
    programs = triton.cdiv(tokens, HEAD_ROWS) * count
    partial_gradients = None if norm is None else heads.new_empty(programs, dim, dtype=torch.float32)
    _rotation_gradients[(programs,)](
        heads, heads.stride(0), norm, *rotation, upstream.contiguous(), gradient, partial_gradients, tokens, count,
        **_head_settings(dim),
    )  # fmt: skip
    return None if partial_gradients is None else partial_gradients.sum(0)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    result = torch.empty_like(gate)
    _gated[(triton.cdiv(gate.numel(), GATES_AT_ONCE),)](gate, up, result, gate.numel(), AT_ONCE=GATES_AT_ONCE)
    return result


def gate_gradients(gate: Tensor, up: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `gate` and `up`, and `gated` once more. They overwrite the three arguments."""
    _gate_gradients[(triton.cdiv(gate.numel(), GATES_AT_ONCE),)](
        gate, up, upstream, gate.numel(), AT_ONCE=GATES_AT_ONCE
    )
    return gate, up, upstream


def _row_settings(rows: Tensor) -> dict[str, Any]:
    width = rows.shape[1]
    padded = triton.next_power_of_2(width)
    return {"WIDTH": width, "PADDED": padded, "num_warps": max(2, min(padded // 512, 16))}


def _head_settings(dim: int) -> dict[str, Any]:
    return {"ROWS": HEAD_ROWS, "HALF": dim // 2, "PADDED_HALF": triton.next_power_of_2(dim // 2)}


@triton.jit
def _add_and_norm(residual, update, weight, total, normed, epsilon, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    column = tl.arange(0, PADDED)
    inside = column < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + column
    hidden = tl.load(residual + places, inside, 0.0)
    if update is not None:
        hidden += tl.load(update + places, inside, 0.0)
        tl.store(total + places, hidden, inside)
    hidden = hidden.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(hidden * hidden, 0) / WIDTH + epsilon)
    tl.store(normed + places, hidden * inverse * tl.load(weight + column, inside, 0.0), inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_gradients(
    total, weight, for_total, for_normed, gradient, partial_gradients, rows, epsilon,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, PADDED)
    in_row = column < WIDTH
    scale = tl.load(weight + column, in_row, 0.0).to(tl.float32)
    for_scale = tl.zeros([PADDED], tl.float32)
    for step in range(ROWS):
        row = program * ROWS + step
        places = row * WIDTH + column
        inside = in_row & (row < rows)
        hidden = tl.load(total + places, inside, 0.0).to(tl.float32)
        upstream = tl.load(for_normed + places, inside, 0.0).to(tl.float32)
        passing = tl.load(for_total + places, inside, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(hidden * hidden, 0) / WIDTH + epsilon)
        unit = hidden * inverse
        for_unit = upstream * scale
        along = tl.sum(for_unit * unit, 0) / WIDTH
        tl.store(gradient + places, passing + inverse * (for_unit - unit * along), inside)
        for_scale += upstream * unit
    tl.store(partial_gradients + program * WIDTH + column, for_scale, in_row)


@triton.jit
def _own_heads(tokens, count, ROWS: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr):
    """A program takes one head of several tokens. Its tokens, its head's first channel, and its tile's mask."""
    program = tl.program_id(0).to(tl.int64)
    token = (program // count * ROWS + tl.arange(0, ROWS))[:, None]
    inside = (token < tokens) & (tl.arange(0, PADDED_HALF) < HALF)[None, :]
    return token, program % count * 2 * HALF, inside


@triton.jit
def _halves(pointers, inside, HALF: tl.constexpr):
    """Channel i of a head turns together with channel i + HALF."""
    return tl.load(pointers, inside, 0.0).to(tl.float32), tl.load(pointers + HALF, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens", "count"])
def _rotate(
    heads, stride, norm, cosines, sines, epsilon, result, tokens, count,
    ROWS: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    token, start, inside = _own_heads(tokens, count, ROWS, HALF, PADDED_HALF)
    channel = tl.arange(0, PADDED_HALF)[None, :]
    first, second = _halves(heads + token * stride + start + channel, inside, HALF)
    if norm is not None:
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first_scale, second_scale = _halves(norm + channel, channel < HALF, HALF)
        first *= inverse * first_scale
        second *= inverse * second_scale
    cosine = tl.load(cosines + token * 2 * HALF + channel, inside, 0.0).to(tl.float32)
    sine = tl.load(sines + token * 2 * HALF + channel, inside, 0.0).to(tl.float32)
    target = result + token * count * 2 * HALF + start + channel
    tl.store(target, first * cosine - second * sine, inside)
    tl.store(target + HALF, second * cosine + first * sine, inside)


@triton.jit(do_not_specialize=["tokens", "count"])
def _rotation_gradients(
    heads, stride, norm, cosines, sines, epsilon, upstream, gradient, partial_gradients, tokens, count,
    ROWS: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    token, start, inside = _own_heads(tokens, count, ROWS, HALF, PADDED_HALF)
    channel = tl.arange(0, PADDED_HALF)[None, :]
    places = token * stride + start + channel
    first_upstream, second_upstream = _halves(upstream + token * count * 2 * HALF + start + channel, inside, HALF)
    cosine = tl.load(cosines + token * 2 * HALF + channel, inside, 0.0).to(tl.float32)
    sine = tl.load(sines + token * 2 * HALF + channel, inside, 0.0).to(tl.float32)
    for_first = first_upstream * cosine + second_upstream * sine
    for_second = second_upstream * cosine - first_upstream * sine
    if norm is not None:
        first, second = _halves(heads + places, inside, HALF)
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first *= inverse
        second *= inverse
        own_part = partial_gradients + tl.program_id(0).to(tl.int64) * 2 * HALF + channel
        tl.store(own_part, tl.sum(for_first * first, 0)[None, :], channel < HALF)
        tl.store(own_part + HALF, tl.sum(for_second * second, 0)[None, :], channel < HALF)
        first_scale, second_scale = _halves(norm + channel, channel < HALF, HALF)
        for_first *= first_scale
        for_second *= second_scale
        along = tl.sum(for_first * first + for_second * second, 1)[:, None] / (2 * HALF)
        for_first = inverse * (for_first - first * along)
        for_second = inverse * (for_second - second * along)
    tl.store(gradient + places, for_first, inside)
    tl.store(gradient + places + HALF, for_second, inside)


@triton.jit
def _gated(gates, ups, result, size, AT_ONCE: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    inside = places < size
    gate = tl.load(gates + places, inside, 0.0).to(tl.float32)
    up = tl.load(ups + places, inside, 0.0).to(tl.float32)
    tl.store(result + places, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _gate_gradients(gates, ups, upstreams, size, AT_ONCE: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)
    inside = places < size
    gate = tl.load(gates + places, inside, 0.0).to(tl.float32)
    up = tl.load(ups + places, inside, 0.0).to(tl.float32)
    upstream = tl.load(upstreams + places, inside, 0.0).to(tl.float32)
    opening = tl.sigmoid(gate)
    tl.store(gates + places, upstream * up * opening * (1 + gate * (1 - opening)), inside)
    tl.store(ups + places, upstream * gate * opening, inside)
    tl.store(upstreams + places, gate * opening * up, inside)
