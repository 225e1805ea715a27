"""Gemma 3 and 4. In Gemma 4, full-attention layers have wider heads, and the last layers may reuse earlier keys."""

import re
from typing import Any

import torch

from verl_like.models.families.record import Family, NamedTensors


def _published_fields(config: Any) -> dict[str, Any]:
    full_attention = config.per_layer_config["full_attention"]
    return {
        "global_head_dim": full_attention.head_dim,
        "num_global_key_value_heads": full_attention.num_key_value_heads,
    }


def _without_layer_configs(config: Any) -> Any:
    """With them, transformers would refuse vLLM the sizes that differ by layer."""
    text = config.get_text_config()
    fields = _published_fields(text)
    text.per_layer_config = None
    text.update(fields)
    text.num_experts_per_tok = text.top_k_experts  # vLLM reads this name when it reports routes
    return config


def _with_unused_norms(model: Any, tensors: NamedTensors) -> NamedTensors:
    """A layer that reuses keys needs no norm for them, but vLLM demands one."""
    yield from tensors
    for name, module in model.named_modules():
        if getattr(module, "is_kv_shared_layer", False):
            yield f"{name}.k_norm.weight", torch.ones(module.head_dim)


def _with_siglips_prefix(model: Any, tensors: NamedTensors) -> NamedTensors:
    for name, tensor in tensors:
        yield re.sub(r"^vision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name), tensor


GEMMA3 = Family(("gemma3",), published_tensors=_with_siglips_prefix)
GEMMA4 = Family(
    ("gemma4", "gemma4_text"),
    native_lacks="layers with heads of different sizes",
    published_fields=_published_fields,
    vllm_config=_without_layer_configs,
    published_tensors=_with_unused_norms,
)
