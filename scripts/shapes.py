"""Models of published shapes with random weights, for the benchmarks."""

from pathlib import Path
from typing import Any

import torch
import transformers

from verl_like.commands.synthetic import write_tokenizer

BYTE_TOKENS = 257  # with the end of a text
VISION_TOKENS = {
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
}


def qwen(family: str, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    return {
        "model_type": family,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    } | more


QWEN3_5 = {
    "vocab_size": 248320,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
EXPERTS = {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
SHAPES = {
    "tiny": qwen("qwen2", 128, 256, 2, 4, 2),
    "0.5B": qwen("qwen2", 896, 4864, 24, 14, 2),
    "1.5B": qwen("qwen2", 1536, 8960, 28, 12, 2),
    "4B": qwen("qwen3", 2560, 9728, 36, 32, 8, head_dim=128),
    "7B": qwen("qwen2", 3584, 18944, 28, 28, 4, tie_word_embeddings=False),
    "hybrid": qwen("qwen3_5_text", 2048, 6144, 24, 8, 2, **QWEN3_5),  # Qwen3.5-2B
    "experts": qwen("qwen3_moe", 2048, 6144, 8, 32, 4, **EXPERTS),  # Qwen3-30B-A3B, cut to 8 layers
}


def vocabulary_of(shape: str) -> int:
    return SHAPES[shape]["vocab_size"]


def random_model(shape: str) -> Any:
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    factory = transformers.AutoModelForCausalLM
    if shape == "hybrid":
        config = _with_a_small_tower(config)
        factory = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return factory.from_config(config, dtype=torch.bfloat16)


def write_tokenizer_of(shape: str, folder: Path) -> None:
    """It knows every row of the output layer."""
    words = [f"w{index}" for index in range(BYTE_TOKENS, vocabulary_of(shape))]
    if shape != "hybrid":
        write_tokenizer(folder, words)
        return
    words[: len(VISION_TOKENS)] = VISION_TOKENS.values()
    tokenizer = write_tokenizer(folder, words)
    tokenizer.add_tokens(list(VISION_TOKENS.values()), special_tokens=True)
    images = transformers.Qwen2VLImageProcessor(patch_size=16)
    videos = transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos, tokenizer.chat_template).save_pretrained(folder)


def _with_a_small_tower(text: Any) -> Any:
    """vLLM serves Qwen3.5 only with an image encoder. The benchmarks show it no images."""
    tower = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
    ids = {f"{name}_token_id": BYTE_TOKENS + index for index, name in enumerate(VISION_TOKENS)}
    return transformers.Qwen3_5Config(
        text_config=text.to_dict(),
        vision_config=tower | {"out_hidden_size": text.hidden_size},
        tie_word_embeddings=True,
        **ids,
    )
