"""Checkpoints that are published in MXFP4 or FP8. They load as bfloat16, and are exported unquantized."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

METHODS = ("fp8", "mxfp4")
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
EXPONENT_BIAS = 127


def quantization_of(config: Any) -> dict[str, Any]:
    return getattr(config, "quantization_config", None) or {}


def drop_quantization(config: Any) -> None:
    """Make a config describe the widened model. One with another method keeps its entry, and is refused for it."""
    if quantization_of(config).get("quant_method") in METHODS:
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)


def widened(stored: dict[str, Any], quantization: dict[str, Any]) -> dict[str, Any]:
    """The same checkpoint, with each quantized tensor and its scales replaced by something that reads their product."""
    tensors = dict(stored)
    for name in stored:
        if quantization.get("quant_method") == "mxfp4" and name.endswith("_scales"):
            weight = name.removesuffix("_scales")
            tensors[weight] = _Mxfp4(tensors.pop(f"{weight}_blocks"), tensors.pop(name))
        elif quantization.get("quant_method") == "fp8" and name.endswith(("_scale_inv", ".weight_scale")):
            weight = name.rpartition("_scale")[0]
            tensors[weight] = _Fp8(stored[weight], tensors.pop(name), quantization.get("weight_block_size"))
    return tensors


@dataclass(frozen=True)
class _Mxfp4:
    """The experts of gpt-oss. Each byte holds two values, the first in its low half. A block shares an exponent."""

    blocks: Any  # [experts, outputs, blocks, bytes]
    exponents: Any  # [experts, outputs, blocks]

    def get_shape(self) -> list[int]:
        experts, outputs, blocks, block_bytes = self.blocks.get_shape()
        return [experts, blocks * block_bytes * 2, outputs]

    def __getitem__(self, experts: Any) -> Tensor:
        magnitudes = torch.tensor(FP4_MAGNITUDES, dtype=torch.bfloat16)
        values = torch.cat([magnitudes, -magnitudes])
        pairs = torch.cartesian_prod(values, values).flip(1)  # by byte
        scales = torch.exp2(self.exponents[experts].float() - EXPONENT_BIAS).bfloat16()
        weights = pairs[self.blocks[experts].int()].flatten(-2) * scales[..., None]
        return weights.flatten(-2).mT


@dataclass(frozen=True)
class _Fp8:
    """One scale for each block of a matrix, as in DeepSeek-V3, or else one for all of it, as in Ministral 3."""

    values: Any
    scales: Any
    block_size: list[int] | None

    def get_shape(self) -> list[int]:
        return self.values.get_shape()

    def __getitem__(self, rows: Any) -> Tensor:
        scales = self.scales[...].float()
        if self.block_size:
            height, width = self.get_shape()[-2:]
            scales = scales.repeat_interleave(self.block_size[0], -2)[..., :height, :][rows]
            scales = scales.repeat_interleave(self.block_size[1], -1)[..., :width]
        elif scales.numel() > 1:  # one for each row, or for each expert
            scales = scales[rows]
        return (self.values[rows].float() * scales).bfloat16()
