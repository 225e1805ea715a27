"""Triton kernels for a mixture of experts. None needs anything from the host, so a CUDA graph can hold them.

A route is one token's choice of one expert. Route `r` is choice `r % k` of token `r // k`.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tiles(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def tiles_for(rows_per_expert: float, dtype: torch.dtype) -> Tiles:
    """Most experts' rows should fit one tile, so that their weights are read once. Chosen on an H200."""
    if dtype == torch.float32:
        return Tiles(rows=32, outputs=64, inputs=32, warps=4, stages=2)
    if rows_per_expert <= 4:
        return Tiles(rows=16, outputs=64, inputs=128, warps=4, stages=4)
    if rows_per_expert <= 12:
        return Tiles(rows=32, outputs=64, inputs=128, warps=4, stages=3)
    if rows_per_expert <= 40:
        return Tiles(rows=64, outputs=128, inputs=64, warps=4, stages=4)
    return Tiles(rows=128, outputs=128, inputs=64, warps=4, stages=3)


def top_experts(sliced_logits: Tensor, k: int, normalise: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each token's `k` likeliest experts, and their probabilities. The logits are [slices to add, tokens, experts]."""
    slices, tokens, experts = sliced_logits.shape
    chosen = sliced_logits.new_empty(tokens, k, dtype=torch.int32)
    weights = sliced_logits.new_empty(tokens, k, dtype=dtype)
    _top_experts[(tokens,)](
        sliced_logits, chosen, weights, tokens,
        SLICES=slices, EXPERTS=experts, PADDED_EXPERTS=triton.next_power_of_2(experts),
        K=k, PADDED_K=triton.next_power_of_2(k), NORMALISE=normalise, num_warps=1,
    )  # fmt: skip
    return chosen, weights


def sorted_routes(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """See `grouped_products.sorted_routes`."""
    routes = chosen.numel()
    order = chosen.new_empty(routes, dtype=torch.int32)
    places = torch.empty_like(order)
    ends = order.new_empty(experts)
    at_once = 512 if routes <= 1024 else 4096
    _sort[(experts,)](chosen.contiguous(), order, places, ends, routes, AT_ONCE=at_once, num_warps=8)
    return order, places, ends


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """See `grouped_products.grouped_product`."""
    result = rows.new_empty(len(rows), matrices.shape[2])
    _launch(rows.contiguous(), matrices, ends, result, len(rows))
    return result


def gated_experts(hidden: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Experts with a SiLU gate, in three kernels. The sum of the result, [k, tokens, hidden], is the layer's output."""
    tokens, k = chosen.shape
    order, _, ends = sorted_routes(chosen, len(down))
    inner = hidden.new_empty(tokens * k, down.shape[2])
    _launch(hidden, gate_up.mT, ends, inner, tokens * k, order=order, k=k, gates=True)
    result = hidden.new_empty(k, *hidden.shape)
    _launch(inner, down.mT, ends, result, tokens * k, order=order, k=k, weights=weights.contiguous())
    return result


def _launch(
    rows: Tensor,
    matrices: Tensor,
    ends: Tensor,
    result: Tensor,
    routes: int,
    order: Tensor | None = None,
    k: int = 1,
    gates: bool = False,
    weights: Tensor | None = None,
) -> None:
    """With `gates`, `rows` are tokens and not yet sorted. With `weights`, the result is weighted and unsorted."""
    experts, inputs, outputs = matrices.shape
    tiles = tiles_for(routes / experts, rows.dtype)
    programs_per_tile = max(1, routes // experts // tiles.rows)
    _multiply[(triton.cdiv(outputs, tiles.outputs), programs_per_tile, experts)](
        rows, matrices, ends, order, weights, result, routes // k, *matrices.stride(),
        ALL_INPUTS=inputs, ALL_OUTPUTS=outputs, K=k, GATES=gates,
        ROWS=tiles.rows, OUTPUTS=tiles.outputs, INPUTS=tiles.inputs, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _top_experts(
    logits, chosen, weights, tokens,
    SLICES: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    K: tl.constexpr, PADDED_K: tl.constexpr, NORMALISE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    expert = tl.arange(0, PADDED_EXPERTS)
    total = tl.zeros([PADDED_EXPERTS], tl.float32)
    for index in tl.static_range(SLICES):
        total += tl.load(logits + (index * tokens + token) * EXPERTS + expert, expert < EXPERTS, 0.0)
    total = total.to(weights.dtype.element_ty).to(tl.float32)  # rounded as the trainer's logits are
    total = tl.where(expert < EXPERTS, total, float("-inf"))
    left = tl.exp(total - tl.max(total, 0))  # the masses of the experts that are not yet chosen
    whole_mass = tl.sum(left, 0)

    slot = tl.arange(0, PADDED_K)
    top_experts = tl.zeros([PADDED_K], tl.int32)
    top_masses = tl.zeros([PADDED_K], tl.float32)
    for index in tl.static_range(K):
        mass, best = tl.max(left, 0, return_indices=True)
        top_experts = tl.where(slot == index, best, top_experts)
        top_masses = tl.where(slot == index, mass, top_masses)
        left = tl.where(expert == best, -1.0, left)
    if NORMALISE:
        whole_mass = tl.sum(top_masses, 0)
    top_experts = tl.minimum(top_experts, EXPERTS - 1)  # a NaN must not choose an expert that is not there
    tl.store(chosen + token * K + slot, top_experts, slot < K)
    tl.store(weights + token * K + slot, top_masses / whole_mass, slot < K)


@triton.jit(do_not_specialize=["routes"])
def _sort(chosen, order, places, ends, routes, AT_ONCE: tl.constexpr):
    """Each expert counts the routes to the experts before it, and then lists its own."""
    expert = tl.program_id(0)
    earlier = tl.zeros([AT_ONCE], tl.int32)
    for start in range(0, routes, AT_ONCE):
        route = start + tl.arange(0, AT_ONCE)
        earlier += (tl.load(chosen + route, route < routes, expert) < expert).to(tl.int32)
    end = tl.sum(earlier, 0)
    for start in range(0, routes, AT_ONCE):
        route = start + tl.arange(0, AT_ONCE)
        is_own = tl.load(chosen + route, route < routes, -1) == expert
        place = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(order + place, route, is_own)
        tl.store(places + route, place, is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    tl.store(ends + expert, end)


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    rows, matrices, ends, order, weights, result, tokens, expert_stride, input_stride, output_stride,
    ALL_INPUTS: tl.constexpr, ALL_OUTPUTS: tl.constexpr, K: tl.constexpr, GATES: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """One tile of one expert's outputs, for its rows. The program of an idle expert reads no weight."""
    expert = tl.program_id(2)
    first = tl.load(ends + expert - 1, expert > 0, 0)
    end = tl.load(ends + expert)
    output = tl.minimum(tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), ALL_OUTPUTS - 1)
    if ALL_OUTPUTS % OUTPUTS == 0:  # the compiler then knows that they are adjacent
        output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    if GATES:  # a gate and its partner lie side by side in the tile
        output = output // 2 + output % 2 * (ALL_OUTPUTS // 2)
    matrix = matrices + expert.to(tl.int64) * expert_stride + output[:, None] * output_stride

    for start in range(first + tl.program_id(1) * ROWS, end, tl.num_programs(1) * ROWS):
        place = start + tl.arange(0, ROWS)
        is_row = place < end
        source = place
        if GATES:
            source = tl.load(order + place, is_row, 0) // K
        sources = rows + source.to(tl.int64)[:, None] * ALL_INPUTS
        total = tl.zeros([OUTPUTS, ROWS], tl.float32)
        for step in range(tl.cdiv(ALL_INPUTS, INPUTS)):
            column = (step * INPUTS + tl.arange(0, INPUTS))[None, :]
            inside = column < ALL_INPUTS
            factors = tl.load(matrix + column * input_stride, inside, 0.0)
            values = tl.load(sources + column, inside & is_row[:, None], 0.0)
            total = tl.dot(factors, tl.trans(values), total, input_precision="ieee")

        if GATES:
            gate, up = tl.split(tl.reshape(tl.trans(total), [ROWS, OUTPUTS // 2, 2]))
            _store(result, gate * tl.sigmoid(gate) * up, place, is_row, ALL_OUTPUTS // 2)
        elif weights is not None:
            route = tl.load(order + place, is_row, 0)
            weighted = total * tl.load(weights + route, is_row, 0.0).to(tl.float32)[None, :]
            _store(result, tl.trans(weighted), route % K * tokens + route // K, is_row, ALL_OUTPUTS)
        else:
            _store(result, tl.trans(total), place, is_row, ALL_OUTPUTS)


@triton.jit
def _store(result, tile, row, is_row, WIDTH: tl.constexpr):
    column = tl.program_id(0) * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(result + row.to(tl.int64)[:, None] * WIDTH + column, tile, is_row[:, None] & (column < WIDTH))
