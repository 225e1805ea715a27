"""Checkpoints that are published in MXFP4 or FP8."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.batches import assert_equal
from support.families import deepseek_v3, gpt_oss, ministral3
from support.family_runs import assert_trains, pool_for
from support.judges import check_replies_of
from support.marks import slow_except
from support.workers import start_actor
from verl_like.errors import InputError
from verl_like.models.admission import admit
from verl_like.models.plain import plain_model
from verl_like.models.source import ModelSource

BLOCK = 40  # it divides no side of a matrix, and no rank's share of one


def in_mxfp4(name, weight):
    """The stored tensors, and the weight that they stand for."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


def in_fp8_blocks(name, weight):
    if "proj" not in name:
        return {name: weight}, weight
    scales = 0.01 + 0.01 * torch.rand([-(-side // BLOCK) for side in weight.shape])
    values = (weight * 64).to(torch.float8_e4m3fn)
    meant = values.float()
    for row, column in itertools.product(*map(range, scales.shape)):
        meant[row * BLOCK : (row + 1) * BLOCK, column * BLOCK : (column + 1) * BLOCK] *= scales[row, column]
    return {name: values, f"{name}_scale_inv": scales}, meant.bfloat16()


def in_fp8_whole(name, weight):
    if not name.startswith("language_model") or "proj" not in name:
        return {name: weight}, weight
    values = (weight * 64).to(torch.float8_e4m3fn)
    scale = torch.tensor(0.013)
    for_activations = {name.replace(".weight", ".activation_scale"): torch.tensor(1.0)}
    return {name: values, f"{name}_scale_inv": scale} | for_activations, (values.float() * scale).bfloat16()


FORMATS = {
    "mxfp4": (gpt_oss, in_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
    "fp8-blocks": (
        deepseek_v3,
        in_fp8_blocks,
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK] * 2},
    ),
    "fp8-whole": (ministral3, in_fp8_whole, {"quant_method": "fp8", "weight_block_size": None}),
}


def with_quantization(folder, target, quantization):
    shutil.copytree(folder, target)
    config = json.loads((folder / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return target


def write_both(folder, kind):
    """The quantized model, and the same one unquantized."""
    model, quantize, quantization = FORMATS[kind]
    torch.manual_seed(0)
    stored = {}
    meant = {}
    for name, weight in load_file(model() / "model.safetensors").items():
        tensors, meant[name] = quantize(name, weight)
        stored |= tensors
    quantized = with_quantization(model(), folder / "quantized", quantization)
    wide = shutil.copytree(model(), folder / "wide")
    save_file(stored, quantized / "model.safetensors", metadata={"format": "pt"})
    save_file(meant, wide / "model.safetensors", metadata={"format": "pt"})
    return quantized, wide


@pytest.mark.parametrize("kind", FORMATS)
def test_each_rank_widens_its_share(pool, tmp_path, kind):
    quantized, wide = write_both(tmp_path, kind)
    weights = start_actor(pool(2), quantized).weights()[0]
    expected = plain_model(wide).state_dict()
    assert_equal(weights, {name: expected[name] for name in weights}, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_vllm_serves_the_widened_model_and_the_export_is_not_quantized(pool, tmp_path, kind):
    quantized, wide = write_both(tmp_path, kind)
    export = assert_trains(pool_for(pool, wide, "vllm"), tmp_path, quantized, "vllm") / "huggingface"
    assert "quantization_config" not in json.loads((export / "config.json").read_text())
    assert_equal(plain_model(export).state_dict(), plain_model(wide).state_dict(), 3e-3)


@pytest.mark.parametrize("kind", slow_except(FORMATS, "fp8-blocks"))
def test_a_judge_is_widened_too(pool, tmp_path, kind):
    quantized, wide = write_both(tmp_path, kind)
    check_replies_of(wide, pool(1), tmp_path, {"reward.reward_model.model_path": str(quantized)})


def test_another_method_is_refused_by_name(tmp_path):
    folder = with_quantization(gpt_oss(), tmp_path / "model", {"quant_method": "awq"})
    with pytest.raises(InputError, match="quantized with awq, and only fp8 and mxfp4 load"):
        admit(ModelSource(str(folder)))
