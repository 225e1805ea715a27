"""Qwen3-Next and Qwen3.5, in which three of four layers are gated delta layers."""

import importlib
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from verl_like.models.delta_layer import DeltaLayer, InterleavedDeltaLayer
from verl_like.models.families.record import Family


def _replace_layers(kind: type[DeltaLayer], model: Any) -> None:
    for block in model.get_decoder().layers:
        if hasattr(block, "linear_attn"):
            block.linear_attn.__class__ = kind
    let_stock_layers_use_the_cpu(type(model).__module__)


@cache
def let_stock_layers_use_the_cpu(module_name: str) -> None:
    """The admission check runs them there. transformers 5.17 hands any tensor to the GPU kernels that are installed."""
    module = importlib.import_module(module_name)
    for name in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn"):
        setattr(module, name, partial(_plain_on_cpu, getattr(module, name)))


def _plain_on_cpu(function: Callable[..., Any], first: Tensor, *arguments: Any, **keywords: Any) -> Any:
    chosen = function if first.is_cuda else inspect.unwrap(function)
    return chosen(first, *arguments, **keywords)


def _vllm_arguments(config: Any) -> dict[str, Any]:
    return {
        "enable_prefix_caching": False,  # experimental for recurrent states, which a burst would leave behind
        "gdn_prefill_backend": "triton",  # FlashInfer's needs nvcc
        "mamba_ssm_cache_dtype": "float32",  # as in the trainer and the plan; Qwen3-Next's config does not say so
    }


QWEN3_NEXT = Family(
    ("qwen3_next",),
    norms_add_one=True,
    layer_types=("linear_attention",),
    prepare=partial(_replace_layers, InterleavedDeltaLayer),
    vllm_arguments=_vllm_arguments,
)
QWEN3_5 = Family(
    ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    sees_images=True,
    saved_as_in_memory=True,
    norms_add_one=True,
    layer_types=("linear_attention",),
    prepare=partial(_replace_layers, DeltaLayer),
    vllm_arguments=_vllm_arguments,
)
