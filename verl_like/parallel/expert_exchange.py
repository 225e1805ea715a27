"""Expert parallelism: each rank of a group holds some of a layer's experts, and tokens travel to them and back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _UnevenAllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = (received, sent, group)
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _UnevenAllToAll.apply(gradient, *ctx.way_back), None, None, None


class ExpertExchange:
    """Of one layer's rows, which are sorted by expert. No token is dropped, so the host has to learn the counts."""

    def __init__(self, ends: Tensor, group: dist.ProcessGroup) -> None:
        """`ends` says where each expert's rows end."""
        self._group = group
        self.own_experts = len(ends) // group.size()
        sent = ends.diff(prepend=ends.new_zeros(1)).view(group.size(), self.own_experts)
        self._arriving = torch.empty_like(sent)  # [ranks, own experts]
        dist.all_to_all_single(self._arriving, sent, group=group)
        self._sent, self._received = torch.stack([sent, self._arriving]).sum(2).tolist()

    def expert_of_each_row(self) -> Tensor:
        """Of the rows that arrive, counted from this rank's first expert."""
        experts = torch.arange(self.own_experts, device=self._arriving.device).repeat(self._group.size())
        return experts.repeat_interleave(self._arriving.flatten(), output_size=sum(self._received))

    def to_experts(self, rows: Tensor) -> Tensor:
        return _UnevenAllToAll.apply(rows, self._sent, self._received, self._group)

    def to_tokens(self, rows: Tensor) -> Tensor:
        return _UnevenAllToAll.apply(rows, self._received, self._sent, self._group)
