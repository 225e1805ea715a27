"""INT8 weights and activations for vLLM's dense layers, quantized as they are loaded. vLLM 0.24 has no such method.

Each output row gets a fresh scale at every load, and each token one at every step, so nothing needs calibration.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import init_int8_linear_kernel
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.parameter import ModelWeightParameter
from vllm.model_executor.utils import replace_parameter

from verl_like.rollout.vllm.private import PROCESSED_MARK

NAME = "verl_like_int8"
ROWS_AT_ONCE = 1024  # bounds the float32 copy


def quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, columns] in int8, and [rows, 1] scales."""
    low, high = weight.aminmax(dim=1, keepdim=True)
    scales = torch.maximum(-low, high).float().clamp(min=1e-12) / 127
    values = torch.empty_like(weight, dtype=torch.int8)
    for start in range(0, len(weight), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        values[rows].copy_((weight[rows] / scales[rows]).round_())
    return values, scales


class Int8LinearMethod(LinearMethodBase):
    uses_meta_device = True  # the 16-bit weight of a layer exists only while that layer is loaded

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        layer.logical_widths = output_partition_sizes
        data = torch.empty(sum(output_partition_sizes), input_size_per_partition, dtype=params_dtype, device="meta")
        weight = ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=attributes["weight_loader"])
        layer.register_parameter("weight", weight)
        initialize_online_processing(layer)
        self._kernel = init_int8_linear_kernel(
            is_channelwise=True, is_static_input_scheme=False, input_symmetric=True, module_name=NAME
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, PROCESSED_MARK, False):
            return
        values, scales = quantized(layer.weight.data)
        replace_parameter(layer, "weight", values)
        replace_parameter(layer, "weight_scale", scales)
        # Inputs are scaled as they come, and have no zero point.
        layer.input_scale = None
        layer.input_zero_point = None
        layer.azp_adj = None
        self._kernel.process_weights_after_loading(layer)
        setattr(layer, PROCESSED_MARK, True)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernel.apply_weights(layer, x, bias)


@register_quantization_config(NAME)
class Int8Config(QuantizationConfig):
    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Int8Config":
        return cls()

    def get_quant_method(self, layer: Any, prefix: str) -> Int8LinearMethod | None:
        return Int8LinearMethod() if isinstance(layer, LinearBase) else None
