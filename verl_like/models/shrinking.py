"""A model's config with small widths and short spans. Its layers, and all that decides how they compute, stay."""

import copy
import re
from typing import Any

from verl_like.models.families import family_of, head_layout, latent_width

VOCABULARY = 96
WINDOW = 4
POSITIONS = 24
HEADS = 4
HEAD_DIM = 32
MLP_WIDTH = 32
# A delta layer normalises outputs near 0. With the usual 1e-6, that multiplies their rounding errors by up to 1,000.
NORM_EPSILON = 1e-3
# Each family has names of its own for these sizes. An entry that matches is lowered to the limit.
LIMITS = {
    r".*vocab.*": VOCABULARY,
    r".*(intermediate_size|ffn_hidden_size|ffn_dim).*|n_inner|d_ff|dff": MLP_WIDTH,
    r"(moe_)?(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_k|moe_top_?k|n_group": 2,
    r"topk_group": 1,
    r"(q|kv)_lora_rank": HEAD_DIM,
    r".*window(_size)?|attention_chunk_size|original_max_position_embeddings": WINDOW,
    r"(mamba_)?chunk_size": WINDOW,  # a state-space layer pads each sequence to a chunk, and keeps its square
    r"(ssm_)?state_size|mamba_d_state": HEAD_DIM,
    r"(linear|index|indexer|swa)_head_dim": HEAD_DIM,
    r"(linear|index|indexer|swa)_(n|num)_(attention_|key_value_)?heads": HEADS,
    r"attention_hidden_size": 2 * HEADS * HEAD_DIM,  # Zamba attends to two hidden states, side by side
    r"attention_head_dim": 2 * HEAD_DIM,
    r"index_topk|indexer_budget": POSITIONS,  # the keys that sparse attention keeps
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": POSITIONS,
}
# Names under which some families repeat the hidden size.
HIDDEN_SIZES = ("word_embed_proj_dim", "embedding_size", "d_model")
HEAD_DIMS = ("head_dim", "kv_channels")
# The sizes of a layer that differs from the others in them, so that it still does.
ODD_LAYER = {"head_dim": 2 * HEAD_DIM, "num_attention_heads": 2 * HEADS, "num_key_value_heads": 1}


def shrunken(config: Any) -> Any:
    """A copy. Of a wrapper, only the decoder shrinks."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    odd_layers = text.to_dict().get("per_layer_config") or {}
    text.per_layer_config = None
    if getattr(text, "num_attention_heads", None):
        _narrow_attention(text)
    if getattr(text, "linear_num_key_heads", None):
        _narrow_delta_layers(text)
    _lower_sizes(text)
    if hasattr(text, "rms_norm_eps"):
        text.rms_norm_eps = NORM_EPSILON
    if odd_layers:
        text.per_layer_config = {index: _lowered_layer(sizes) for index, sizes in odd_layers.items()}
    for name in text.sub_configs:
        sub_config = getattr(text, name, None)
        if sub_config:
            _lower_sizes(sub_config)
    family_of(config).shrink(text)
    return config


def _narrow_attention(config: Any) -> None:
    """Four heads. Pairs of them share a key-value head if the model's heads share theirs."""
    heads, kv_heads, head_dim = head_layout(config)
    if head_dim > HEAD_DIM and not _rotary_needs_head_dim(config):
        head_dim = HEAD_DIM
    hidden_size = HEADS * head_dim
    for name in HIDDEN_SIZES:
        if vars(config).get(name) == config.hidden_size:
            setattr(config, name, hidden_size)
    for name in HEAD_DIMS:
        if vars(config).get(name) and not latent_width(config):  # whose heads have several parts
            setattr(config, name, head_dim)
    config.hidden_size = hidden_size
    config.num_attention_heads = HEADS
    if getattr(config, "num_key_value_heads", None):
        config.num_key_value_heads = HEADS if kv_heads == heads else HEADS // 2


def _narrow_delta_layers(config: Any) -> None:
    values_of_a_key = config.linear_num_value_heads // config.linear_num_key_heads
    config.linear_num_key_heads = 2
    config.linear_num_value_heads = 2 * values_of_a_key
    config.linear_key_head_dim = 16
    config.linear_value_head_dim = 8


def _rotary_needs_head_dim(config: Any) -> bool:
    """Some settings count a head's channels, and a share of a narrower head may come out odd."""
    rope = getattr(config, "rope_parameters", None) or {}
    counts_channels = "mrope_section" in rope or hasattr(config, "rotary_dim")
    rotated_channels = HEAD_DIM * (rope.get("partial_rotary_factor") or 1)
    return counts_channels or rotated_channels % 2 != 0


def _lowered_layer(sizes: dict[str, Any]) -> dict[str, Any]:
    return {name: ODD_LAYER.get(name) or _lowered(name, value) for name, value in sizes.items()}


def _lower_sizes(config: Any) -> None:
    for name, value in list(vars(config).items()):
        lowered = _lowered(name, value)
        if lowered != value:
            setattr(config, name, lowered)


def _lowered(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _lowered(str(key), item) for key, item in value.items()}
    if isinstance(value, list):
        return [_lowered(name, item) for item in value]
    if type(value) is not int:
        return value
    if name.endswith(("token_id", "pad_index")):
        return min(value, VOCABULARY - 1)
    for pattern, limit in LIMITS.items():
        if re.fullmatch(pattern, name):
            return min(value, limit)
    return value
