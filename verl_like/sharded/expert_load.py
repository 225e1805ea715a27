"""How evenly a mixture's routers spread the tokens of a mini-batch over the experts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from verl_like.models.experts import experts_of


class ExpertLoad:
    def __init__(self, model: nn.Module) -> None:
        self._counters = [module.route_ends for module in experts_of(model)]
        self._totals = [torch.zeros_like(counter) for counter in self._counters]

    @contextmanager
    def counting(self, is_filler: bool) -> Iterator[None]:
        """Around a forward pass. What the backward pass recomputes is thus left out."""
        for counter in self._counters:
            counter.zero_()
        yield
        if not is_filler:
            for total, counter in zip(self._totals, self._counters, strict=True):
                total += counter

    def metrics(self) -> dict[str, float]:
        """Over all ranks, which ask together. A dense model has none."""
        if not self._totals:
            return {}
        ends = torch.cat(self._totals).cpu()
        dist.all_reduce(ends)
        peaks = []
        idle = 0
        for layer_ends in ends.split([len(total) for total in self._totals]):
            tokens = layer_ends.diff(prepend=layer_ends.new_zeros(1)).double()
            peaks.append(float(tokens.max() / tokens.mean()) if tokens.any() else 1.0)
            idle += int((tokens == 0).sum())
        return {
            "experts/max_load": sum(peaks) / len(peaks),
            "experts/max_load_of_worst_layer": max(peaks),
            "experts/idle_share": idle / len(ends),
        }
