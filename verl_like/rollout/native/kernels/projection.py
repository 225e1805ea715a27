"""A linear layer on few rows, where all the time goes into reading the weights.

The inner axis is cut into slices, so that a narrow layer still has enough programs to keep the memory busy. The slices'
results are added by the kernel that reads them, in a fixed order.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from verl_like.models import gate_product
from verl_like.rollout.native.kernels.launch import let_next_start, limits_of, wait_for_previous
from verl_like.rollout.native.kernels.pointwise import gated

MOST_ROWS = 64  # beyond this, cuBLAS is faster
MOST_SLICES = 8
MOST_STAGES = 6
OUTPUTS_AT_ONCE = 64
INPUTS_AT_ONCE = 128
PREFETCHED = tl.constexpr(256)  # inputs of each output; more were slower


def project(hidden: Tensor, weight: Tensor) -> Tensor:
    """[slices, rows, outputs], whose sum over the slices is `hidden @ weight.T`."""
    if _is_faster_here(hidden):
        return sliced_product(hidden, weight)
    return F.linear(hidden, weight)[None]


def project_gated(hidden: Tensor, weight: Tensor) -> Tensor:
    """[rows, outputs / 2]: SiLU of the first half of `hidden @ weight.T`, times the second half."""
    if _is_faster_here(hidden):
        return gated_product(hidden, weight)
    if gate_product.suits(hidden, len(weight) // 2):
        return gate_product.gate_product(hidden, weight, keep=False)[0]
    return gated(F.linear(hidden, weight))


def sliced_product(hidden: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    steps = triton.cdiv(inputs, INPUTS_AT_ONCE)
    wanted = limits_of(hidden.device).multiprocessors // triton.cdiv(outputs, OUTPUTS_AT_ONCE)
    steps_per_slice = triton.cdiv(steps, max(1, min(wanted, MOST_SLICES)))
    result = hidden.new_empty(triton.cdiv(steps, steps_per_slice), len(hidden), outputs, dtype=torch.float32)
    _launch(hidden, weight, result, steps_per_slice, gates=False)
    return result


def gated_product(hidden: Tensor, weight: Tensor) -> Tensor:
    """In one slice: this layer is wide."""
    outputs, inputs = weight.shape
    result = hidden.new_empty(1, len(hidden), outputs // 2)
    _launch(hidden, weight, result, triton.cdiv(inputs, INPUTS_AT_ONCE), gates=True)
    return result[0]


def _is_faster_here(hidden: Tensor) -> bool:
    rows, inputs = hidden.shape
    aligned = hidden.dtype == torch.bfloat16 and inputs % 16 == 0
    return aligned and rows <= MOST_ROWS and limits_of(hidden.device).capability >= 8


def _launch(hidden: Tensor, weight: Tensor, result: Tensor, steps_per_slice: int, gates: bool) -> None:
    limits = limits_of(hidden.device)
    slices, rows, _ = result.shape
    outputs, inputs = weight.shape
    tiles = triton.cdiv(outputs, OUTPUTS_AT_ONCE)
    padded_rows = max(16, triton.next_power_of_2(rows))
    # All programs should run at once: the few of a last wave could not keep the memory busy.
    neighbours = triton.cdiv(tiles * slices, limits.multiprocessors)
    stage_bytes = (OUTPUTS_AT_ONCE + padded_rows) * INPUTS_AT_ONCE * weight.element_size()
    stages = max(2, min(limits.shared_bytes // neighbours // stage_bytes, MOST_STAGES))
    _multiply[(tiles, slices)](
        hidden, weight, result, rows, outputs, inputs, steps_per_slice,
        ROWS=padded_rows, OUTPUTS=OUTPUTS_AT_ONCE, INPUTS=INPUTS_AT_ONCE, GATES=gates,
        num_stages=stages, **limits.overlap,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "steps_per_slice"])
def _multiply(
    hidden, weight, result, rows, outputs, inputs, steps_per_slice,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    own_slice = tl.program_id(1)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    row = tl.arange(0, ROWS)
    start = own_slice * steps_per_slice * INPUTS
    steps = tl.minimum(steps_per_slice, tl.cdiv(inputs - start, INPUTS))
    weight_row = tl.minimum(output, outputs - 1)
    if GATES:  # a gate and its partner lie side by side in the tile
        weight_row = weight_row // 2 + weight_row % 2 * (outputs // 2)
    weight_rows = weight + weight_row.to(tl.int64)[:, None] * inputs
    if OVERLAP:  # the memory would idle while the small kernel before this one runs
        ahead = tl.minimum(tl.minimum(steps * INPUTS, inputs - start), PREFETCHED)
        halves = weight_rows + start + tl.arange(0, 2)[None, :] * (ahead // 2)  # one for each thread
        _prefetch(halves, ahead)  # a weight has two bytes
    wait_for_previous(OVERLAP)

    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(steps):
        column = start + step * INPUTS + tl.arange(0, INPUTS)
        inside = (column < inputs)[None, :]
        weights = tl.load(weight_rows + column[None, :], inside, 0.0)
        values = tl.load(hidden + row[:, None] * inputs + column[None, :], inside & (row < rows)[:, None], 0.0)
        total = tl.dot(weights, tl.trans(values), total)
    let_next_start(OVERLAP)
    if GATES:
        gate, up = tl.split(tl.reshape(tl.trans(total), [ROWS, OUTPUTS // 2, 2]))
        _store(result, gate * tl.sigmoid(gate) * up, rows, outputs // 2)
    else:
        _store(result + own_slice * rows * outputs, tl.trans(total), rows, outputs)


@triton.jit
def _store(result, tile, rows, width):
    row = tl.arange(0, tile.shape[0])[:, None]
    column = tl.program_id(0) * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    tl.store(result + row * width + column, tile, (row < rows) & (column < width))


@triton.jit
def _prefetch(pointers, size):
    """So many bytes from each pointer on, into the L2 cache."""
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l,r", [pointers, size], tl.int32, is_pure=False, pack=1)
