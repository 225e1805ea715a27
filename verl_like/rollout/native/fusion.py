"""Sibling projections of one input as one matrix product, without touching the model's code."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
)


class _Fused(nn.Module):
    """The first sibling that is called computes for all, and the others pick up their parts."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        super().__init__()
        self.sizes = [layer.out_features for layer in layers]
        self.weight = _joined(layers, "weight")
        self.bias = None if layers[0].bias is None else _joined(layers, "bias")
        self.parts: dict[int, Tensor] = {}

    def forward(self, index: int, hidden: Tensor) -> Tensor:
        if not self.parts:
            self.parts.update(enumerate(F.linear(hidden, self.weight, self.bias).split(self.sizes, -1)))
        return self.parts.pop(index)


class _Part(nn.Module):
    def __init__(self, fused: _Fused, index: int) -> None:
        super().__init__()
        self.fused = fused
        self.index = index

    def forward(self, hidden: Tensor) -> Tensor:
        return self.fused(self.index, hidden)


def _joined(layers: list[nn.Linear], name: str) -> nn.Parameter:
    """The layers' own parameters become views of the result, so that loading them fills it."""
    parts = [getattr(layer, name) for layer in layers]
    joined = torch.cat(parts)
    for part, view in zip(parts, joined.split([len(part) for part in parts]), strict=True):
        part.data = view
    return nn.Parameter(joined, requires_grad=False)


def _can_fuse(layers: list[Any]) -> bool:
    if any(type(layer) is not nn.Linear for layer in layers):
        return False
    same_input = len({layer.in_features for layer in layers}) == 1
    all_or_none_biased = len({layer.bias is None for layer in layers}) == 1
    return same_input and all_or_none_biased


def fuse_projections(model: nn.Module) -> None:
    for module in list(model.modules()):
        for names in SIBLINGS:
            layers: list[Any] = [getattr(module, name, None) for name in names]
            if _can_fuse(layers):
                fused = _Fused(layers)
                for index, name in enumerate(names):
                    setattr(module, name, _Part(fused, index))
