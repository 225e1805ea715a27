"""What single families do differently from the rest. models/admission.py refuses one whose habit is missing here."""

from typing import Any

# These give their sliding window only to the mask, which packed attention does not use.
WINDOW_ONLY_IN_MASK = ("phimoe", "qwen2_moe")
# These multiply their logits by `logits_scaling`. The others divide.
MULTIPLY_LOGITS = ("hyperclovax",)


def logit_scale(config: Any) -> float:
    """The factor between the output layer's result and the logits."""
    scale = getattr(config, "logit_scale", None) or 1.0
    scaling = getattr(config, "logits_scaling", None) or 1.0
    if config.model_type in MULTIPLY_LOGITS:
        return scale * scaling
    return scale / scaling


def mark_windows(model: Any) -> None:
    """Give `mask_window` to each attention layer that slides without telling its attention function."""
    config = model.config
    if config.model_type not in WINDOW_ONLY_IN_MASK:
        return
    kinds = getattr(config, "layer_types", None)
    for index, block in enumerate(model.get_decoder().layers):
        if kinds is None or kinds[index] == "sliding_attention":
            block.self_attn.mask_window = config.sliding_window


def head_layout(config: Any) -> tuple[int, int, int]:
    """Attention heads, key-value heads, and the width of each."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, kv_heads, head_dim
