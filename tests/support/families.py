"""The families that are tested in full. tests/test_families.py runs each row, and docs/models.md lists them.

Each model is tiny, with the config fields and the tensor names of the published checkpoints.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.hybrids import tiny_qwen
from support.models import BOS, EOS, LOGITS, SIZES, STOP, new_folder, tiny, vary_constants, write_tokenizer
from support.vision import tiny_vlm
from verl_like.models.wrappers import language_model_factory

BOTH = ("native", "vllm")
VLLM = ("vllm", "transformers")


@dataclass(frozen=True)
class Row:
    id: str
    title: str  # in the docs
    folder: Callable[[], Path]
    engines: tuple[str, ...] = BOTH
    packed: bool = True
    images: bool = False
    features: str = ""  # what sets it apart
    in_ci: bool = False
    vllm_needs_bfloat16: bool = False


@torch.no_grad()
def written(fields, seed=0):
    """A random model whose config.json has exactly these fields."""
    folder = new_folder(fields["model_type"])
    (folder / "config.json").write_text(json.dumps(fields))
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(seed)
    model = language_model_factory(config).from_config(config)
    vary_constants(model)
    for name, tensor in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "layer_scalar", "_proj_bias")):
            tensor += 0.1 * torch.randn_like(tensor)
        if name.endswith("k_norm.weight") and config.model_type == "gemma4":  # nothing else scales its attention
            tensor *= len(tensor) ** -0.5
    model.generation_config = transformers.GenerationConfig(eos_token_id=[EOS, STOP])
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(fields | {"architectures": [type(model).__name__]}))
    write_tokenizer(folder)
    return folder


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    save_file(load_file(path) | tensors, path, metadata={"format": "pt"})
    return folder


ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP = "vision_tower.vision_model."
SPARE_ID = LOGITS - 1  # no test's text holds it


@cache
def gemma3():
    text = SIZES | {
        "model_type": "gemma3_text",
        "sliding_window": 6,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 24,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    vision = ENCODER | {
        "model_type": "siglip_vision_model",
        "image_size": 28,
        "patch_size": 14,
        "vision_use_head": False,
    }
    wrapper = {"model_type": "gemma3", "mm_tokens_per_image": 4, "image_token_index": SPARE_ID}
    folder = written(wrapper | {"text_config": text, "vision_config": vision})
    tensors = load_file(folder / "model.safetensors")
    published = {re.sub(r"^vision_tower\.(vision_model\.)?", SIGLIP, name): tensors[name] for name in tensors}
    save_file(published, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _gemma4(seed=0, **changes):
    text = SIZES | {
        "model_type": "gemma4_text",
        "pad_token_id": 0,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 6,
        "global_head_dim": 64,
        "final_logit_softcapping": 30.0,
        "vocab_size_per_layer_input": LOGITS,
    }
    vision = ENCODER | {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "position_embedding_size": 8,
        "use_clipped_linears": True,
    }
    vision |= {"model_type": "gemma4_vision", "default_output_length": 280}
    wrapper = {"model_type": "gemma4", "image_token_id": SPARE_ID, "audio_config": None}
    return written(wrapper | {"text_config": text | changes, "vision_config": vision}, seed)


@cache
def gemma4_shared(**changes):
    """As E2B and E4B."""
    return _gemma4(num_kv_shared_layers=2, hidden_size_per_layer_input=16, use_double_wide_mlp=True, **changes)


@cache
def gemma4_experts():
    """As 26B-A4B. Without the experts, that is 31B."""
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    keys = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    return _gemma4(hidden_size_per_layer_input=0, use_bidirectional_attention="vision", **experts, **keys)


def _mistral3(text):
    vision = ENCODER | {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14}
    wrapper = {"model_type": "mistral3", "image_token_index": SPARE_ID, "tie_word_embeddings": False}
    return written(wrapper | {"text_config": SIZES | text, "vision_config": vision})


@cache
def mistral3():
    return _mistral3({"model_type": "mistral", "sliding_window": None, "rope_theta": 1e9})


@cache
def ministral3():
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 128.0, "original_max_position_embeddings": 16}
    rope |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    return _mistral3({"model_type": "ministral3", "sliding_window": None, "rope_parameters": rope})


@cache
def llama4(seed=0, **changes):
    text = SIZES | {
        "model_type": "llama4_text",
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 64,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 128,  # the least that vLLM takes on a CPU
        "attn_temperature_tuning": True,
        "floor_scale": 4,
        "attn_scale": 0.5,
    }
    vision = ENCODER | {"model_type": "llama4_vision_model", "image_size": 28, "patch_size": 14}
    vision |= {"intermediate_size": 128, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    wrapper = {"model_type": "llama4", "image_token_index": SPARE_ID}
    return written(wrapper | {"text_config": text | changes, "vision_config": vision}, seed)


GPT_OSS = SIZES | {
    "model_type": "gpt_oss",
    "head_dim": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "experts_per_token": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "swiglu_limit": 7.0,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 64,
        "truncate": False,
    },
}


@cache
def gpt_oss(seed=0):
    return written(GPT_OSS, seed)


ROUTED = {name: size for name, size in SIZES.items() if name != "head_dim"} | {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 48,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
PREDICTION_LAYER = {
    "model.layers.2.eh_proj.weight": torch.ones(128, 256),
    "model.layers.2.enorm.weight": torch.ones(128),
}


@cache
def deepseek_v3(seed=0, **changes):
    rope = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
    fields = {"model_type": "deepseek_v3", "n_group": 4, "topk_group": 2, "rope_theta": 10000, "rope_scaling": rope}
    return add_tensors(written(LATENT | fields | changes, seed), PREDICTION_LAYER)


@cache
def moonlight():
    code = {"AutoConfig": "configuration_deepseek.Config", "AutoModelForCausalLM": "modeling_deepseek.Model"}
    fields = {"model_type": "deepseek_v3", "q_lora_rank": None, "n_shared_experts": 2, "num_nextn_predict_layers": 0}
    return written(LATENT | fields | {"rope_theta": 50000, "auto_map": code})


@cache
def glm4_moe():
    fields = {"model_type": "glm4_moe", "head_dim": 32, "partial_rotary_factor": 0.5, "attention_bias": True}
    return add_tensors(written(ROUTED | fields | {"use_qk_norm": True}), PREDICTION_LAYER)


@cache
def glm4_moe_lite():
    return add_tensors(written(LATENT | {"model_type": "glm4_moe_lite", "v_head_dim": 64}), PREDICTION_LAYER)


@cache
def phi3(original_max_position_embeddings=512):
    factors = {"short_factor": [1 + i / 16 for i in range(12)], "long_factor": [1.0 + i for i in range(12)]}
    fields = {name: size for name, size in SIZES.items() if name != "head_dim"} | {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": original_max_position_embeddings,
        "rope_scaling": {"type": "longrope"} | factors,
    }
    return written(fields)


SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "vocab_size": LOGITS, "bos_token_id": BOS, "eos_token_id": EOS}


@cache
def falcon():
    return written(SMALL | {"model_type": "falcon", "num_attention_heads": 4, "initializer_range": 0.05})


@cache
def mamba():
    return written(SMALL | {"model_type": "mamba", "state_size": 4})


ROWS = [
    Row("llama", "Llama 2 and 3", partial(tiny, "llama")),
    Row("qwen2", "Qwen2 and 2.5", partial(tiny, "qwen2")),
    Row("qwen3", "Qwen3", partial(tiny, "qwen3")),
    Row("qwen3_moe", "Qwen3-MoE", partial(tiny, "qwen3_moe"), features="experts"),
    Row("gemma2", "Gemma 2", partial(tiny, "gemma2"), features="windows, soft caps"),
    Row("gemma3", "Gemma 3", gemma3, features="wrapper, windows"),
    Row(
        "gemma4_shared",
        "Gemma 4 E2B and E4B",
        gemma4_shared,
        VLLM,
        features="wrapper, two head sizes, shared keys",
        in_ci=True,
    ),
    Row("gemma4_experts", "Gemma 4 26B-A4B", gemma4_experts, VLLM, features="wrapper, two head sizes, experts"),
    Row("mistral3", "Mistral Small 3", mistral3, features="wrapper"),
    Row("ministral3", "Ministral 3", ministral3, features="wrapper, FP8 files"),
    Row("llama4", "Llama 4", llama4, VLLM, features="wrapper, chunked attention, experts", in_ci=True),
    Row("gpt_oss", "gpt-oss", gpt_oss, VLLM, features="sinks, experts, MXFP4 files", in_ci=True),
    Row("deepseek_v3", "DeepSeek-V3", deepseek_v3, VLLM, features="latent attention, experts, FP8 files", in_ci=True),
    Row("moonlight", "Moonlight", moonlight, VLLM, features="latent attention, experts"),
    Row("glm4_moe", "GLM-4.5 to 4.7", glm4_moe, features="experts"),
    Row("glm4_moe_lite", "GLM-4.7-Flash", glm4_moe_lite, VLLM, features="latent attention, experts"),
    Row("phi3", "Phi-3 and Phi-4-mini", phi3, features="`longrope`"),
    Row(
        "qwen3_5",
        "Qwen3.5",
        partial(tiny_qwen, "qwen3_5"),
        images=True,
        features="delta layers",
        vllm_needs_bfloat16=True,
    ),
    Row(
        "qwen3_5_moe",
        "Qwen3.5-MoE",
        partial(tiny_qwen, "qwen3_5_moe"),
        images=True,
        features="delta layers, experts",
        vllm_needs_bfloat16=True,
    ),
    Row(
        "qwen3_next",
        "Qwen3-Next",
        partial(tiny_qwen, "qwen3_next"),
        features="delta layers, experts",
        vllm_needs_bfloat16=True,
    ),
    Row("qwen2_5_vl", "Qwen2.5-VL", partial(tiny_vlm, "qwen2_5_vl"), images=True),
    Row("qwen3_vl", "Qwen3-VL", partial(tiny_vlm, "qwen3_vl"), images=True),
    Row("qwen3_vl_moe", "Qwen3-VL-MoE", partial(tiny_qwen, "qwen3_vl_moe"), images=True, features="experts"),
    Row("idefics3", "SmolVLM", partial(tiny_vlm, "idefics3"), images=True),
    Row("falcon", "Falcon", falcon, VLLM, packed=False, features="attention code of its own"),
    Row("mamba", "Mamba", mamba, ("transformers",), packed=False, features="recurrent"),
]


def docs_table():
    lines = [
        "| family | what sets it apart | packing and Ulysses | images | native engine | vLLM |",
        "|---|---|---|---|---|---|",
    ]
    for row in ROWS:
        answers = [row.packed, row.images, "native" in row.engines, "vllm" in row.engines]
        cells = ["yes" if answer else "no" for answer in answers]
        if row.vllm_needs_bfloat16:
            cells[-1] = "in bfloat16"
        lines.append(f"| {' | '.join([row.title, row.features, *cells])} |")
    return "\n".join(lines)
