"""One record for each family that differs from the default. models/admission.py notices a habit that is missing.

To add a family, put a file with a `Family` into this folder, and a row into tests/support/families.py.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any

from verl_like.models.families.record import Family

DEFAULT = Family()


@cache
def records() -> dict[str, Family]:
    """Every record in this folder's files, by model type."""
    by_type: dict[str, Family] = {}
    for file in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{file.name}")
        for value in vars(module).values():
            if isinstance(value, Family):
                by_type |= dict.fromkeys(value.model_types, value)
    return by_type


def family_of(config: Any) -> Family:
    """A wrapper without a record has that of its decoder."""
    by_type = records()
    return by_type.get(config.model_type) or by_type.get(config.get_text_config().model_type, DEFAULT)


def logit_scale(config: Any) -> float:
    """The factor between the output layer's result and the logits."""
    scale = getattr(config, "logit_scale", None) or 1.0
    scaling = getattr(config, "logits_scaling", None) or 1.0
    if family_of(config).multiplies_logits:
        return scale * scaling
    return scale / scaling


def head_layout(config: Any) -> tuple[int, int, int]:
    """Attention heads, key-value heads, and the width of each. Where layers differ, those with the largest cache."""
    layers = config.per_layer_config if config.per_layer_attributes else [config]
    return max(map(_head_layout_of_layer, layers), key=lambda layout: layout[1] * layout[2])


def _head_layout_of_layer(config: Any) -> tuple[int, int, int]:
    heads = getattr(config, "num_attention_heads", None) or 1  # a recurrent model may have none
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if latent_width(config):
        return heads, kv_heads, config.qk_nope_head_dim + config.qk_rope_head_dim
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, kv_heads, head_dim


def latent_width(config: Any) -> int:
    """What latent attention compresses a token's keys and values to. 0 for any other attention."""
    rank = getattr(config, "kv_lora_rank", None)
    return rank + config.qk_rope_head_dim if rank else 0
