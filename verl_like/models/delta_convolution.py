"""The short convolution, its activation and the heads' unit norm in Triton. Only its input is kept for the gradient."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_like.models.delta_layer import DeltaHeads, DeltaInputs
from verl_like.models.delta_layout import DeltaLayout
from verl_like.models.delta_rule import NORM_EPSILON

TOKENS_AT_ONCE = 32
TOKENS_OF_A_WARP = 8  # at once, in the sums' gradient
CHANNELS_AT_ONCE = 128
EPSILON = tl.constexpr(NORM_EPSILON)


def convolve(inputs: DeltaInputs, layout: DeltaLayout) -> tuple[Tensor, ...]:
    """Queries, keys and values in running order."""
    by_tap = inputs.weight.squeeze(1).T.contiguous()
    return _Convolution.apply(inputs.mixed, by_tap, inputs.heads, layout)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixed: Tensor, by_tap: Tensor, heads: DeltaHeads, layout: DeltaLayout) -> tuple[Tensor, ...]:
        ctx.save_for_backward(mixed, by_tap)
        ctx.layout = layout
        parts = [mixed.new_empty(part.shape) for part in heads.split(mixed)]
        _launch_by_part(_activations, mixed, by_tap, layout, parts, TOKENS=TOKENS_AT_ONCE, num_warps=8)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        mixed, by_tap = ctx.saved_tensors
        layout = ctx.layout
        tokens, channels = mixed.shape
        tiles = triton.cdiv(tokens, TOKENS_AT_ONCE)
        for_sums = mixed.new_empty(tokens, channels)
        for_weight = mixed.new_empty(tiles, *by_tap.shape, dtype=torch.float32)
        parts = [part.contiguous() for part in upstream]
        _launch_by_part(
            _sums_gradient, mixed, by_tap, layout, parts, for_sums=for_sums, for_weight=for_weight,
            TOKENS=TOKENS_OF_A_WARP, TILES=TOKENS_AT_ONCE // TOKENS_OF_A_WARP,
            PADDED_TAPS=triton.next_power_of_2(len(by_tap)), num_warps=1,
        )  # fmt: skip

        for_mixed = torch.empty_like(for_sums)
        _inputs_gradient[(triton.cdiv(channels, CHANNELS_AT_ONCE), tiles)](
            for_sums, by_tap, layout.places, layout.depths, for_mixed, tokens,
            CHANNELS=channels, TAPS=len(by_tap), TOKENS=TOKENS_AT_ONCE, AT_ONCE=CHANNELS_AT_ONCE,
        )  # fmt: skip
        borrowed = layout.borrowed
        returned = for_sums[borrowed.readers].float() * by_tap[borrowed.taps]
        totals = for_mixed[borrowed.places].float().index_add_(0, borrowed.lenders, returned)
        for_mixed.index_copy_(0, borrowed.places, totals.to(mixed.dtype))
        return for_mixed, for_weight.sum(0).to(by_tap.dtype), None, None


def _launch_by_part(
    kernel: Any, mixed: Tensor, by_tap: Tensor, layout: DeltaLayout, parts: list[Tensor], **further: Any
) -> None:
    """For the queries, the keys and the values. A program takes some tokens of one head."""
    taps, channels = by_tap.shape
    first_channel = 0
    for part, is_unit in zip(parts, (True, True, False), strict=True):
        tokens, heads, dim = part.shape
        kernel[(heads, triton.cdiv(tokens, TOKENS_AT_ONCE))](
            mixed, mixed.stride(0), by_tap, layout.sources, tokens, first_channel, part,
            CHANNELS=channels, TAPS=taps, DIM=dim, PADDED_DIM=triton.next_power_of_2(dim), UNIT=is_unit,
            **further,
        )  # fmt: skip
        first_channel += heads * dim


@triton.jit
def _tile(index, tokens, first_channel, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TOKENS: tl.constexpr):
    """The tokens of this tile and the channels of this program, whether each exists, and their places in the part."""
    token = index.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    within = tl.arange(0, PADDED_DIM)[None, :]
    column = tl.program_id(0) * DIM + within
    places = token[:, None] * tl.num_programs(0) * DIM + column
    return token, first_channel + column, token < tokens, within < DIM, places


@triton.jit
def _tapped(mixed, row, sources, tap, token, channel, has_token, has_channel, TAPS: tl.constexpr):
    source = tl.load(sources + token * TAPS + tap, has_token, -1)[:, None]
    return tl.load(mixed + source * row + channel, (source >= 0) & has_channel, 0.0).to(tl.float32)


@triton.jit
def _sums(
    mixed, row, by_tap, sources, token, channel, has_token, has_channel, CHANNELS: tl.constexpr, TAPS: tl.constexpr
):  # fmt: skip
    sums = tl.zeros([token.shape[0], channel.shape[1]], tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(by_tap + tap * CHANNELS + channel, has_channel, 0.0).to(tl.float32)
        sums += _tapped(mixed, row, sources, tap, token, channel, has_token, has_channel, TAPS) * weight
    return sums


@triton.jit(do_not_specialize=["tokens"])
def _activations(
    mixed, row, by_tap, sources, tokens, first_channel, part,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, UNIT: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(1)
    token, channel, has_token, has_channel, places = _tile(index, tokens, first_channel, DIM, PADDED_DIM, TOKENS)
    sums = _sums(mixed, row, by_tap, sources, token, channel, has_token, has_channel, CHANNELS, TAPS)
    active = sums * tl.sigmoid(sums)
    if UNIT:
        active *= tl.rsqrt(tl.sum(active * active, 1) + EPSILON)[:, None]
    tl.store(part + places, active, has_token[:, None] & has_channel)


@triton.jit(do_not_specialize=["tokens"])
def _sums_gradient(
    mixed, row, by_tap, sources, tokens, first_channel, for_part, for_sums, for_weight,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, UNIT: tl.constexpr,
    TOKENS: tl.constexpr, TILES: tl.constexpr, PADDED_TAPS: tl.constexpr,
):  # fmt: skip
    """Also gives its tokens' share of the weight's gradient. It is one warp, because sums across warps are slow."""
    each_tap = tl.arange(0, PADDED_TAPS)[:, None]
    shares = tl.zeros([PADDED_TAPS, PADDED_DIM], tl.float32)
    for step in range(TILES):
        index = tl.program_id(1) * TILES + step
        token, channel, has_token, has_channel, places = _tile(index, tokens, first_channel, DIM, PADDED_DIM, TOKENS)
        gradient = tl.load(for_part + places, has_token[:, None] & has_channel, 0.0).to(tl.float32)
        sums = _sums(mixed, row, by_tap, sources, token, channel, has_token, has_channel, CHANNELS, TAPS)
        sigmoid = tl.sigmoid(sums)
        if UNIT:
            active = sums * sigmoid
            inverse = tl.rsqrt(tl.sum(active * active, 1) + EPSILON)[:, None]
            along = tl.sum(gradient * active, 1)[:, None]
            gradient = (gradient - active * (along * inverse * inverse)) * inverse
        gradient *= sigmoid * (1 + sums * (1 - sigmoid))
        for tap in tl.static_range(TAPS):
            tapped = _tapped(mixed, row, sources, tap, token, channel, has_token, has_channel, TAPS)
            shares += tl.where(each_tap == tap, tl.sum(gradient * tapped, 0)[None, :], 0.0)
        tl.store(for_sums + token[:, None] * CHANNELS + channel, gradient, has_token[:, None] & has_channel)
    within = tl.arange(0, PADDED_DIM)[None, :]
    for_weight += tl.program_id(1).to(tl.int64) * TAPS * CHANNELS + first_channel + tl.program_id(0) * DIM
    tl.store(for_weight + each_tap * CHANNELS + within, shares, (each_tap < TAPS) & (within < DIM))


@triton.jit(do_not_specialize=["tokens"])
def _inputs_gradient(
    for_sums, by_tap, places, depths, for_mixed, tokens,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """From the tokens of an input's own segment that have read it."""
    token = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    channel = (tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE))[None, :]
    has_channel = channel < CHANNELS
    gradient = tl.zeros([TOKENS, AT_ONCE], tl.float32)
    for later in tl.static_range(TAPS):
        reader = token + later
        has_read = tl.load(depths + reader, reader < tokens, -1)[:, None] >= later
        weight = tl.load(by_tap + (TAPS - 1 - later) * CHANNELS + channel, has_channel, 0.0).to(tl.float32)
        for_sum = tl.load(for_sums + reader[:, None] * CHANNELS + channel, has_read & has_channel, 0.0)
        gradient += for_sum.to(tl.float32) * weight
    place = tl.load(places + token, token < tokens, -1)[:, None]
    tl.store(for_mixed + place * CHANNELS + channel, gradient, (place >= 0) & has_channel)
