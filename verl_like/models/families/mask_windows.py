"""Families that give their sliding window only to the mask, which packed attention does not use."""

from typing import Any

from verl_like.models.families.record import Family


def mark_windows(model: Any) -> None:
    """Give `mask_window` to each attention layer that slides."""
    config = model.config
    kinds = getattr(config, "layer_types", None)
    for index, block in enumerate(model.get_decoder().layers):
        if kinds is None or kinds[index] == "sliding_attention":
            block.self_attn.mask_window = config.sliding_window


PHIMOE = Family(("phimoe",), prepare=mark_windows)
QWEN2_MOE = Family(("qwen2_moe",), prepare=mark_windows)
