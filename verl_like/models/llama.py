"""Which models have Llama's block. On a GPU, the trainer and the native engine run it on kernels of their own."""

from typing import Any

from verl_like.models.attention import AttentionRule

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def has_llama_blocks(model: Any) -> bool:
    """Code that comes with a checkpoint may differ under the same family name."""
    config = model.config
    if config.model_type not in FAMILIES or not type(model).__module__.startswith("transformers."):
        return False
    block = model.get_decoder().layers[0]
    return config.hidden_act == "silu" and block.self_attn.o_proj.bias is None and block.mlp.down_proj.bias is None


def attention_rule(attention: Any) -> AttentionRule:
    window = getattr(attention, "sliding_window", None)
    if attention.config.model_type == "mistral":
        window = attention.config.sliding_window
    return AttentionRule(attention.scaling, window, None)
