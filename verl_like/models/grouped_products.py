"""Rows sorted by expert, and their products with each expert's matrix, as operators that torch.compile knows.

`ends` says where each expert's rows end. It stays on the device.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# torch has a grouped kernel for these generations of GPUs. On others, it loops over the experts on the host.
GROUPED_CAPABILITIES = (9, 10)
FEW_ROWS = 128  # for each expert; the time then goes into reading the weights


@torch.library.custom_op("verl_like::sorted_routes", mutates_args=())
def sorted_routes(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """A stable sort of the entries of `chosen`: their order, the place of each in that order, and `ends`."""
    if chosen.is_cuda and chosen.numel():
        from verl_like.models import expert_kernels

        return expert_kernels.sorted_routes(chosen, experts)
    order = chosen.flatten().argsort(stable=True)
    ends = chosen.flatten().bincount(minlength=experts).cumsum(0)
    return order.int(), order.argsort().int(), ends.int()


@sorted_routes.register_fake
def _(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    order = chosen.new_empty(chosen.numel(), dtype=torch.int32)
    return order, torch.empty_like(order), order.new_empty(experts)


class Rearranged(torch.autograd.Function):
    """`rows[sources]`, where row `i` goes to `places[i]`. The backward pass gathers too, so it needs no atomics."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        """`places` is [rows, copies of each]."""
        ctx.save_for_backward(places)
        return rows.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        copies = upstream.index_select(0, places.flatten())
        if places.shape[1] == 1:
            return copies, None, None
        return copies.unflatten(0, places.shape).sum(1), None, None


@torch.library.custom_op("verl_like::grouped_product", mutates_args=())
def grouped_product(rows: Tensor, weight: Tensor, ends: Tensor, inputs_first: bool) -> Tensor:
    """`weight` is [experts, inputs, outputs] if `inputs_first`, and otherwise [experts, outputs, inputs]."""
    matrices = weight if inputs_first else weight.mT
    if not rows.is_cuda or not len(rows):
        parts = zip(_split(rows, ends), matrices, strict=True)
        return torch.cat([part @ matrix for part, matrix in parts])
    if len(rows) > FEW_ROWS * len(ends) and _has_grouped_kernel(rows, *weight.shape[1:]):
        return F.grouped_mm(rows.contiguous(), matrices, offs=ends)
    from verl_like.models import expert_kernels

    return expert_kernels.grouped_product(rows, matrices, ends)


@grouped_product.register_fake
def _(rows: Tensor, weight: Tensor, ends: Tensor, inputs_first: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[2 if inputs_first else 1])


@torch.library.custom_op("verl_like::grouped_outer_product", mutates_args=())
def _grouped_outer_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """`left.T @ right` over each expert's rows. It is 0 for an idle expert."""
    if len(left) and _has_grouped_kernel(left, left.shape[1], right.shape[1]):
        return F.grouped_mm(left.contiguous().T, right.contiguous(), offs=ends)
    result = left.new_empty(len(ends), left.shape[1], right.shape[1])
    for left_part, right_part, matrix in zip(_split(left, ends), _split(right, ends), result, strict=True):
        torch.mm(left_part.T, right_part, out=matrix)
    return result


@_grouped_outer_product.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _has_grouped_kernel(rows: Tensor, *widths: int) -> bool:
    if not rows.is_cuda or rows.dtype != torch.bfloat16 or any(width % 8 for width in widths):
        return False
    return torch.cuda.get_device_capability(rows.device)[0] in GROUPED_CAPABILITIES


def _split(rows: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return rows.tensor_split(ends[:-1].tolist())


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weight, ends, ctx.inputs_first = inputs
    ctx.save_for_backward(rows if weight.requires_grad else None, weight, ends)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight, ends = ctx.saved_tensors
    for_rows = None
    if ctx.needs_input_grad[0]:
        for_rows = grouped_product(upstream, weight, ends, not ctx.inputs_first)
    for_weight = None
    if ctx.needs_input_grad[1] and ctx.inputs_first:
        for_weight = _grouped_outer_product(rows, upstream, ends)
    elif ctx.needs_input_grad[1]:
        for_weight = _grouped_outer_product(upstream, rows, ends)
    return for_rows, for_weight, None, None


grouped_product.register_autograd(_backward, setup_context=_keep_for_backward)
