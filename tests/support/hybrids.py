"""Tiny models of Qwen3.5, Qwen3-Next and Qwen3-VL-MoE, stored as the published checkpoints are."""

from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.models import EOS, SIZES, STOP, new_folder, vary_constants, write_tokenizer
from support.runs import column, toy_settings, train, write_rows
from support.vision import pictured_rows, qwen
from verl_like.models.families.qwen_hybrids import let_stock_layers_use_the_cpu

HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
DELTA = {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "mlp_only_layers": [],
}
PUBLISHED_WIDTHS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = {"shared_expert_intermediate_size": 48}
QWEN3_5 = DELTA | {
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
TEXT = {
    "qwen3_5": QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3_5_moe": QWEN3_5 | EXPERTS | SHARED_EXPERT,
    "qwen3_next": DELTA | EXPERTS | SHARED_EXPERT | {"partial_rotary_factor": 0.25, "norm_topk_prob": True},
    "qwen3_vl_moe": EXPERTS | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
}


@cache
@torch.no_grad()
def tiny_qwen(family="qwen3_5", seed=0, **changes):
    """The model's folder. All but Qwen3-Next see images. `changes` go into the text config."""
    folder = new_folder(family)
    torch.manual_seed(seed)
    text = TEXT[family] | changes
    model = _text_model(family, text, folder) if family == "qwen3_next" else _vision_model(family, text, folder)
    if family in HYBRIDS:
        let_stock_layers_use_the_cpu(type(model).__module__)
    vary_constants(model)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # at first a state fades within a token, which would hide a wrong one
            parameter.uniform_(-5, -1)
        if name.endswith("conv1d.weight"):
            parameter.normal_(0, 0.5)
    model.generation_config = transformers.GenerationConfig(eos_token_id=[EOS, STOP])
    model.save_pretrained(folder, save_original_format=family == "qwen3_next")  # the others' experts are fused
    file = folder / "model.safetensors"
    tensors = load_file(file)
    if family == "qwen3_vl_moe":
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    else:
        tensors |= _prediction_layer(tensors, model.config.get_text_config())
    save_file(tensors, file, metadata={"format": "pt"})
    return folder


def assert_vllm_follows_training(ranks, folder, family, changes=None):
    """Two large steps, with images if the family sees them. vLLM's delta layers compute only in bfloat16."""
    settings = {
        "A.model.path": str(tiny_qwen(family, **PUBLISHED_WIDTHS)),
        "A.actor.optim.lr": 1e-2,
        "A.rollout": {"name": "vllm", "dtype": "bfloat16", "calculate_log_probs": True},
        "data": {"max_prompt_length": 64, "max_response_length": 20},
    }
    if family != "qwen3_next":
        settings["data.train_files"] = write_rows(folder / "rows.jsonl", pictured_rows(folder))
    steps = train(ranks, toy_settings(folder, settings | (changes or {})))
    gaps = column(steps, "training/rollout_log_probs_diff_mean")
    print(f"{family}: vLLM's log-probs within {gaps} of the trainer's")
    assert len(gaps) == 2
    assert max(gaps) < 0.05


def _text_model(family, text, folder):
    write_tokenizer(folder)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES | text))


def _vision_model(family, text, folder):
    processor, settings = qwen("qwen3_vl", folder)
    processor.save_pretrained(folder)
    settings["text_config"] |= text
    if family != "qwen3_vl_moe":
        settings["vision_config"]["deepstack_visual_indexes"] = []
    is_tied = text.get("tie_word_embeddings", False)
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=is_tied, **settings)
    return transformers.AutoModelForImageTextToText.from_config(config)


def _prediction_layer(tensors, config):
    """The block that predicts a second token, which transformers does not build."""
    last_block = f".layers.{config.num_hidden_layers - 1}."
    hidden = config.hidden_size
    extra = {"mtp.fc.weight": torch.randn(hidden, 2 * hidden)}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        extra[f"mtp.{norm}.weight"] = torch.randn(hidden)
    for name, tensor in tensors.items():
        if last_block in name:
            extra["mtp.layers.0." + name.partition(last_block)[2]] = torch.randn_like(tensor)
    return extra
