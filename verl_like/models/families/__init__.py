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
    """Attention heads, key-value heads, and the width of each."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, kv_heads, head_dim
