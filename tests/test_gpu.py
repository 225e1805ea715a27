"""What exists only on a GPU: the bfloat16 kernels, CUDA graphs, sleep and offloading."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support import engines
from support.batches import assert_equal, plain_update, random_batch, relative_error, whole
from support.engines import TRUNCATIONS, generate, log_prob_gaps, make_requests, native_engine, tokens_of
from support.features import REWARD, settings_for
from support.kernels import (
    FUSED_FAMILIES,
    check_bundles,
    check_fused_blocks,
    check_fused_draw,
    check_gate_product,
    check_head_kernels,
    check_sliced_product,
    check_split_kv,
    check_tiled_attention,
    check_training_block,
)
from support.models import FAMILIES, tiny, tiny_caller
from support.quantized import assert_each_sync_equals_a_fresh_load
from support.runs import column, fine_tune, toy_rows, toy_settings, train, write_rows
from support.vision import pictured_rows, tiny_vlm
from support.workers import inside, start_actor, start_rollout
from verl_like.models import attention, llama
from verl_like.planning.plan import Limits
from verl_like.rollout.engine import Sampling
from verl_like.rollout.native import model as cached_model

pytestmark = pytest.mark.gpu
ENGINE = {"dtype": "bfloat16", "graphs": True, "max_requests": 16, "cache_bytes": 2**29}


@pytest.mark.parametrize("window", [None, 7])
def test_the_attention_kernels_agree_with_float32(window):
    torch.manual_seed(0)
    layout = torch.tensor([[20, 9, 1, 33], [0, 0, 0, 0], [0, 20, 20, 0]])
    segments, scoring = attention.Segments(*layout, torch.device("cuda")), attention.AttentionRule(0.2, window, None)
    inputs = [torch.randn(rows, heads, 64, device="cuda").bfloat16() for rows, heads in ((63, 4), (103, 2), (103, 2))]

    def run(kernel, dtype):
        parts = [part.to(dtype).detach().requires_grad_() for part in inputs]
        output = kernel(*parts, segments, scoring).float()
        return dict(
            enumerate([output.detach(), *(g.float() for g in torch.autograd.grad(output.square().sum(), parts))])
        )

    for kernel in [attention.torch_varlen] + [attention.flash_varlen] * bool(attention._flash_attn_varlen):
        assert relative_error(run(kernel, torch.bfloat16), run(attention.by_segment, torch.float32)) < 0.01


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_the_decoding_kernel_equals_plain_attention(dtype, tolerance):
    check_split_kv("cuda", dtype, tolerance)
    check_bundles("cuda", dtype, tolerance)


@pytest.mark.parametrize("graphs", [False, True])
def test_bundles_change_no_token(monkeypatch, graphs):
    """The cache is so small that rows are preempted, and come back alone."""
    monkeypatch.setattr(cached_model, "BYTES_WORTH_A_KERNEL", 1)
    requests = make_requests((200, 7, 70, 130), 10, 80)
    engine = native_engine(device="cuda", max_length=320, cache_tokens=3072, graphs=graphs)
    assert tokens_of(generate(engine, requests)) == engines.transformers_greedy(tiny(), requests)


def test_the_gate_inside_its_product_equals_the_plain_one():
    if torch.cuda.get_device_capability()[0] != attention.HOPPER:
        pytest.skip("only Hopper uses this kernel")
    check_gate_product("cuda", torch.bfloat16, 1e-2)
    check_training_block("cuda", "qwen2", torch.bfloat16, 0.05, tokens=2100)


def test_the_product_for_few_rows_equals_the_plain_one():
    check_sliced_product("cuda", torch.bfloat16)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("family", FUSED_FAMILIES)
def test_the_fused_blocks_equal_transformers(family, dtype, tolerance):
    check_fused_blocks("cuda", family, dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("family", llama.FAMILIES)
def test_the_training_block_equals_transformers(family, dtype, tolerance):
    check_training_block("cuda", family, dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
def test_the_heads_kernels_equal_their_plain_twins(dtype, tolerance):
    check_head_kernels("cuda", dtype, tolerance)


def test_tiled_attention_equals_plain_attention():
    check_tiled_attention("cuda", torch.bfloat16, 0.05)


def test_the_fused_sampler_draws_what_the_plain_one_draws():
    check_fused_draw("cuda", rows=500)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_equals_transformers(family):
    requests = make_requests((1, 7, 70, 130), 3, 80)
    engine = native_engine(family, "cuda", max_length=256, cache_tokens=512, graphs=family == "qwen2")
    assert tokens_of(generate(engine, requests)) == engines.transformers_greedy(tiny(family), requests)


@pytest.mark.parametrize("sampling", TRUNCATIONS)
def test_sampled_frequencies_follow_the_exact_distribution(sampling):
    engine = native_engine(device="cuda", max_length=256, cache_tokens=2**16, graphs=True)
    engines.assert_samples_exactly(engine, tiny(), sampling, 20000)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe"])
def test_bfloat16_gradients_are_close_to_the_plain_ones(gpu, family):
    batch = whole(random_batch(longest=40).keep(["advantages", "ref_log_probs"]))
    folder = tiny(family, head_dim={"qwen2": 64, "qwen3": 128}.get(family, 32))  # two for our attention kernels
    outputs, _, gradients = plain_update(folder, batch)
    plan = {"compile": family != "llama", "keep_gathered": True, "recomputed_layers": 1, "training": Limits(128)}
    actor = start_actor(gpu, folder, dtype="bfloat16", keep_logits=family == "qwen2", **plan)
    assert (actor.backward(batch).tokens["log_probs"] - outputs["log_probs"]).abs().mean() < 0.02
    assert relative_error(actor.gradients()[0], gradients) < (0.15 if "moe" in family else 0.04)


@pytest.mark.parametrize(
    "plan",
    [{"offload_weights": True, "offload_optimizer": True}, {"compute_from_host": True}, {"offload_activations": True}],
    ids=lambda plan: next(iter(plan)),
)
def test_offloading_changes_no_update(gpu, plan):
    found = []
    for options in ({}, plan):
        with gpu.borrowed():
            actor = start_actor(gpu, tiny(), recomputed_layers=2, **options)
            for seed in range(3):
                actor.update(whole(random_batch(seed)), 1e-4)
                inside(gpu, lambda rank: rank.make_room())
            found.append(actor.weights()[0])
    assert_equal(*found, 2e-5)


@pytest.mark.parametrize("name", ["native", "vllm"])
def test_the_engine_follows_large_weight_changes_through_sleep(gpu, name):
    requests = make_requests([300, 5, 70], 4, 40, Sampling(0.8, ignore_eos=True))
    actor = start_actor(gpu, tiny(), offload_weights=True)
    rollout = start_rollout(gpu, name=name, sleep=True, cache_tokens=2**20, **ENGINE)

    def freed_by_sleep(rank):
        torch.cuda.empty_cache()
        before = torch.cuda.mem_get_info()[0]
        rank.make_room()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0] - before

    def peak(rank):
        rank.memory_peaks.take()
        return rank.memory_peaks.take()[0]

    seen = []
    for seed in (1, 2, 1):
        actor.become(tiny(seed=seed))
        ended = generate(rollout, requests)
        gaps = log_prob_gaps(tiny(seed=seed), requests, ended)
        print(f"{name}: log-probs within {gaps.mean():.4f} (mean) and {gaps.max():.4f} (max) of float32")
        assert gaps.mean() < 0.02
        assert log_prob_gaps(tiny(seed=0), requests, ended).mean() > 0.3
        seen.append(np.concatenate(tokens_of(ended)))
        unasked = generate(rollout, [replace(request, log_probs=False) for request in requests])
        assert (np.concatenate(tokens_of(unasked)) == seen[-1]).mean() > 0.8  # rounding may send one another way
        awake = inside(gpu, peak)[0]
        assert inside(gpu, freed_by_sleep)[0] >= 2**28
        assert 0 <= inside(gpu, peak)[0] <= awake - 2**28
    assert (seen[0] == seen[2]).mean() > 0.9


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
def test_8_bit_weights_are_fresh_after_each_sync_and_memory_stays_flat(gpu, quantization):
    folder = tiny(hidden_size=512, head_dim=128, intermediate_size=4096, num_hidden_layers=8, initializer_range=0.02)
    layer_bytes = 2 * 3 * 512 * 4096  # in bfloat16, without the small attention; the embedding is smaller

    def sync_again(rank):
        torch.cuda.reset_peak_memory_stats()
        rank.roles["actor"].model.version += 1
        rank.roles["rollout"].sync()
        return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()

    actor = start_actor(gpu, folder)
    rollout = start_rollout(gpu, name="vllm", quantization=quantization, **ENGINE)
    assert_each_sync_equals_a_fresh_load(gpu, actor, rollout, folder)
    held, peaks = np.array([inside(gpu, sync_again)[0] for _ in range(10)]).T
    requests = make_requests([70, 5], 4, 40, Sampling(ignore_eos=True))
    gaps = log_prob_gaps(folder, requests, generate(rollout, requests))
    print(f"{quantization}: held {held}, peaks {(peaks - held) / layer_bytes} layers, gap {gaps.mean():.4f}")
    assert held.max() == held[0]
    assert (peaks - held).max() < 3 * layer_bytes
    assert gaps.mean() < 0.1


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
def test_an_8_bit_engine_follows_training_through_sleep(gpu, tmp_path, quantization):
    changes = {
        "A.actor": {"fsdp_config": {"dtype": "bfloat16"}, "optim": {"lr": 1e-2}, "use_torch_compile": False},
        "A.rollout": {"name": "vllm", "free_cache_engine": True, "quantization": quantization},
        "trainer": {"device": "cuda", "total_training_steps": 3},
    }
    steps = train(gpu, toy_settings(tmp_path, changes))
    print(gaps := column(steps, "training/rollout_log_probs_diff_mean"))
    assert max(gaps) < 0.1
    assert column(steps, "rollout_corr/rollout_is_mean") == pytest.approx([1] * 3, abs=0.05)


@pytest.mark.parametrize("name", ["native", "vllm"])
@pytest.mark.parametrize(
    "frozen", [{"A.model.lora_rank": 4}, {"A.actor.freeze_vision_tower": True}], ids=["lora", "tower"]
)
def test_what_is_not_trained_also_comes_back_after_sleep(gpu, tmp_path, name, frozen):
    changes = {
        "A.model.path": str(tiny_vlm()),
        "A.actor": {"fsdp_config": {"dtype": "bfloat16"}, "optim": {"lr": 1e-2}, "use_kl_loss": True},
        "A.rollout": {"name": name, "free_cache_engine": True, "calculate_log_probs": True},
        "data": {"train_files": write_rows(tmp_path / "rows.jsonl", pictured_rows(tmp_path)), "max_prompt_length": 64},
        "trainer": {"device": "cuda", "total_training_steps": 3},
    }
    steps = train(gpu, toy_settings(tmp_path, changes | frozen))
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < 0.02


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_vllm_follows_training_with_tools(gpu, tmp_path, family):
    changes = settings_for(("multi-turn", "vllm"), tmp_path) | {
        "A.model.path": str(tiny_caller(family)),
        "A.actor.fsdp_config.dtype": "bfloat16",
        "A.actor.use_torch_compile": False,
        "A.rollout.n": 16,
        "trainer.device": "cuda",
    }
    steps = train(gpu, toy_settings(tmp_path, changes, REWARD))
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < 0.02
    assert min(column(steps, "tools/calc_gsm8k_reward/calls")) > 0


def test_lora_vision_tools_a_critic_and_resuming_work_together(gpu, tmp_path):
    changes = settings_for(("lora", "vision", "multi-turn", "critic"), tmp_path)
    changes |= {"trainer.device": "cuda", "A.actor.fsdp_config.dtype": "bfloat16", "A.actor.use_torch_compile": False}
    train(gpu, toy_settings(tmp_path, changes | {"trainer.total_training_steps": 1}, REWARD))
    steps = train(gpu, toy_settings(tmp_path, changes, REWARD))
    assert list(steps) == [2]
    assert steps[2]["training/rollout_log_probs_diff_mean"] < 0.02
    assert min(steps[2][name] for name in ("actor/grad_norm", "critic/grad_norm", "tools/calc_gsm8k_reward/calls")) > 0


def test_supervised_training_lowers_the_loss(gpu, tmp_path):
    chats = [{"messages": [*row["prompt"], {"role": "assistant", "content": "always this"}]} for row in toy_rows(8)]
    settings = {
        "model.path": str(tiny()),
        "optim.lr": 3e-3,
        "data": {"train_files": write_rows(tmp_path / "chats.jsonl", chats), "train_batch_size": 8},
        "trainer": {"device": "cuda", "total_epochs": 8, "default_local_dir": str(tmp_path / "run")},
    }
    losses = column(fine_tune(gpu, settings), "train/loss")
    assert losses[-1] < losses[0] / 2
