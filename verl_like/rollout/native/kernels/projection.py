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

from verl_like.rollout.native.kernels.launch import let_next_start, limits_of, wait_for_previous

MOST_ROWS = 64  # beyond this, cuBLAS is faster
MOST_SLICES = 8
PROGRAMS_PER_MULTIPROCESSOR = 2
OUTPUTS_AT_ONCE = 64
INPUTS_AT_ONCE = 128
STAGES = 4
PREFETCHED = 256
EARLY = False
WARPS = 4


def project(hidden: Tensor, weight: Tensor) -> Tensor:
    """[slices, rows, outputs], whose sum over the slices is `hidden @ weight.T`."""
    if len(hidden) > MOST_ROWS or hidden.dtype != torch.bfloat16 or limits_of(hidden.device).capability < 8:
        return F.linear(hidden, weight)[None]
    return sliced_product(hidden, weight)


def sliced_product(hidden: Tensor, weight: Tensor) -> Tensor:
    limits = limits_of(hidden.device)
    rows = len(hidden)
    outputs, inputs = weight.shape
    tiles = triton.cdiv(outputs, OUTPUTS_AT_ONCE)
    steps = triton.cdiv(inputs, INPUTS_AT_ONCE)
    wanted = int(PROGRAMS_PER_MULTIPROCESSOR * limits.multiprocessors / tiles)
    steps_per_slice = triton.cdiv(steps, max(1, min(wanted, MOST_SLICES)))
    slices = triton.cdiv(steps, steps_per_slice)
    padded_rows = max(16, triton.next_power_of_2(rows))
    stage_bytes = (OUTPUTS_AT_ONCE + padded_rows) * INPUTS_AT_ONCE * weight.element_size()
    result = hidden.new_empty(slices, rows, outputs, dtype=torch.float32)
    _multiply[(tiles, slices)](
        hidden, weight, result, rows, outputs, inputs, steps_per_slice,
        ROWS=padded_rows, OUTPUTS=OUTPUTS_AT_ONCE, INPUTS=INPUTS_AT_ONCE, PREFETCHED=PREFETCHED, EARLY=EARLY,
        num_warps=WARPS, num_stages=min(STAGES, limits.shared_bytes // stage_bytes), **limits.overlap,
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["rows", "steps_per_slice"])
def _multiply(
    hidden, weight, result, rows, outputs, inputs, steps_per_slice,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PREFETCHED: tl.constexpr, EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    own_slice = tl.program_id(1)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    row = tl.arange(0, ROWS)
    start = own_slice * steps_per_slice * INPUTS
    steps = tl.minimum(steps_per_slice, tl.cdiv(inputs - start, INPUTS))
    weight_rows = weight + tl.minimum(output, outputs - 1).to(tl.int64)[:, None] * inputs
    if EARLY:
        let_next_start(OVERLAP)
    if OVERLAP and PREFETCHED > 0:
        # The memory would idle while the small kernel before this one runs. A cache line holds 64 weights.
        lines = tl.minimum(start + 64 * tl.arange(0, PREFETCHED // 64), inputs - 1)
        _prefetch(weight_rows + lines[None, :])
    wait_for_previous(OVERLAP)

    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(steps):
        column = start + step * INPUTS + tl.arange(0, INPUTS)
        inside = (column < inputs)[None, :]
        weights = tl.load(weight_rows + column[None, :], inside, 0.0)
        values = tl.load(hidden + row[:, None] * inputs + column[None, :], inside & (row < rows)[:, None], 0.0)
        total = tl.dot(weights, tl.trans(values), total)
    if not EARLY:
        let_next_start(OVERLAP)
    places = (own_slice * rows + row[None, :]) * outputs + output[:, None]
    tl.store(result + places, total, (row < rows)[None, :] & (output < outputs)[:, None])


@triton.jit
def _prefetch(pointers):
    instruction: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)
