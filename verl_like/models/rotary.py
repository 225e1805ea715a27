"""Rotary scaling that depends on the length: Phi's `longrope`, and `dynamic`.

transformers chooses the frequencies by the longest sequence of each call. An engine cannot know how long a response
will be, and in a pack one sample would change another. So a run keeps those of its longest possible sequence, as vLLM
does.
"""

from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

BY_LENGTH = ("dynamic", "longrope")


def scaling_threshold(config: Any) -> int | None:
    """The length above which a text config's frequencies change. None if they never do."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    if rope.get("rope_type") == "dynamic":
        return config.max_position_embeddings
    return None


def fix_frequencies(model: Any, longest: int) -> None:
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        if rope_type not in BY_LENGTH or not hasattr(module, "inv_freq"):
            continue
        if longest > (scaling_threshold(module.config) or longest):
            module.inv_freq, module.attention_scaling = ROPE_INIT_FUNCTIONS[rope_type](module.config, seq_len=longest)
        module.rope_type = "default"  # which transformers never updates
