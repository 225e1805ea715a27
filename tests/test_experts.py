"""Mixtures of experts: grouped products against a plain loop, and expert parallelism against one rank."""

import importlib
import subprocess
import sys

import pytest
import torch
import transformers

from support.batches import assert_equal, assert_plain, plain_update, random_batch, relative_error, whole
from support.experts import largest_gradient_error
from support.families import ROWS
from support.marks import slow_except
from support.models import VOCABULARY, source, tiny
from support.runs import column, saved_tensors, toy_settings, train
from support.workers import inside, start_actor
from verl_like.models.experts import experts_of, use_grouped_products
from verl_like.models.plain import plain_model
from verl_like.models.source import ModelSource
from verl_like.models.weights import in_memory_names, open_weights
from verl_like.planning.plan import Limits

# Ranks, experts, and the plan.
LAYOUTS = {
    "2": (2, 4, {"expert_parallel": 2, "training": Limits(24), "keep_gathered": True}),
    "2, with Ulysses": (2, 4, {"expert_parallel": 2, "sequence_parallel": 2, "recomputed_layers": 2}),
    "4": (4, 4, {"expert_parallel": 4, "training": Limits(16), "recomputed_layers": 1}),
    "2, in uneven shards": (4, 6, {"expert_parallel": 2, "training": Limits(16), "recomputed_layers": 1}),
    "2, in empty shards": (4, 2, {"expert_parallel": 2, "training": Limits(16), "keep_gathered": True}),
    "2, in two copies": (4, 4, {"expert_parallel": 2, "shard_size": 2}),
    "2, on the host": (2, 4, {"expert_parallel": 2, "compute_from_host": True}),
}
# Each stores or activates its experts in a way of its own.
OTHER_EXPERTS = {
    "gpt_oss": ("GptOssExperts", {"num_local_experts": 5, "intermediate_size": 12}),
    "nemotron_h": ("NemotronHExperts", {"n_routed_experts": 5, "moe_intermediate_size": 12}),
}


@pytest.mark.parametrize("size", [(1, 5, 2, 10, 7), (50, 6, 3, 16, 8), (9, 3, 1, 8, 8)])
def test_grouped_products_equal_a_plain_loop(size):
    assert largest_gradient_error(size, "cpu", torch.float32) < 1e-5


@pytest.mark.parametrize("family", OTHER_EXPERTS)
def test_other_kinds_of_experts_equal_transformers_loop(family):
    name, sizes = OTHER_EXPERTS[family]
    config = transformers.AutoConfig.for_model(family, hidden_size=16, experts_implementation="eager", **sizes)
    module = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    hidden = torch.randn(11, 16, requires_grad=True)
    weights, chosen = torch.randn(11, 5).topk(2)

    def results():
        output = module(hidden, chosen, weights)
        return output, torch.autograd.grad(output.square().sum(), [hidden, *module.parameters()])

    expected = results()
    use_grouped_products(module)
    torch.testing.assert_close(results(), expected, atol=1e-3, rtol=1e-4)
    assert experts_of(module)[0].route_ends[-1] == 22


def test_the_kernels_equal_a_plain_loop_when_interpreted():
    pytest.importorskip("triton")
    program = """
import os
os.environ['TRITON_INTERPRET'] = '1'
from support.experts import *
check_expert_kernels('cpu')
check_top_experts('cpu')
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "2", "2, with Ulysses"))
def test_expert_parallelism_gives_the_update_of_one_rank(pool, layout):
    ranks, experts, plan = LAYOUTS[layout]
    folder = tiny("qwen3_moe", num_experts=experts)
    batch = whole(random_batch())
    devices = pool(ranks)
    actor = start_actor(devices, folder, **plan)
    assert_plain(actor, folder, batch)

    alone = start_actor(pool(1), folder)
    inside(devices, lambda rank: rank.roles["actor"].model.root.zero_grad())
    for _ in range(2):
        norm = actor.update(batch, 1e-4).shared["grad_norm"]
        assert norm == pytest.approx(alone.update(batch, 1e-4).shared["grad_norm"], rel=1e-4)
    assert norm > 1  # so it was clipped
    assert_equal(actor.weights()[-1], alone.weights()[0], 5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("row", [row for row in ROWS if "experts" in row.features], ids=lambda row: row.id)
def test_every_familys_experts_can_be_divided(pool, row):
    assert ModelSource(str(row.folder())).shape(VOCABULARY).experts.count > 1
    batch = whole(random_batch())
    _, _, gradients = plain_update(row.folder(), batch)
    actor = start_actor(pool(2), row.folder(), expert_parallel=2, recomputed_layers=1, training=Limits(40))
    actor.backward(batch)
    expected = {name: gradient for name, gradient in gradients.items() if gradient is not None}
    assert relative_error(actor.gradients()[0], expected) < 1e-4


def test_a_rank_reads_only_its_own_experts_from_the_files():
    class Noted:
        def __init__(self, name):
            self.name = name

        def __getitem__(self, index):
            read.append(self.name)
            return files[self.name][index]

    read = []
    files = open_weights(source("qwen3_moe").weight_files())
    name = "model.layers.1.mlp.experts.gate_up_proj"
    stored = dict(in_memory_names(source("qwen3_moe").skeleton(), {key: Noted(key) for key in files}))
    assert torch.equal(stored[name][1:3], plain_model(tiny("qwen3_moe")).get_parameter(name)[1:3])
    own = [f"model.layers.1.mlp.experts.{index}.{part}_proj.weight" for index in (1, 2) for part in ("gate", "up")]
    assert read == own


def test_a_rank_without_tokens_still_serves_its_experts(pool):
    """One token chooses one expert, so one rank has only a filler, and one may get no row at all."""
    folder = tiny("qwen3_moe", num_experts_per_tok=1)
    batch = whole(random_batch(prompt_lengths=[1], n=1, longest=1))
    assert_plain(start_actor(pool(2), folder, expert_parallel=2), folder, batch)


@pytest.mark.slow
@pytest.mark.parametrize("expert_parallel", [1, 2])
def test_compiled_blocks_give_the_plain_gradient_and_compile_once(pool, expert_parallel):
    ranks = pool(expert_parallel)
    folder = tiny("qwen3_moe")
    actor = start_actor(ranks, folder, compile=True, recomputed_layers=1, expert_parallel=expert_parallel)

    def compilations(rank):
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert_plain(actor, folder, whole(random_batch()))
    before = inside(ranks, compilations)
    assert_plain(actor, folder, whole(random_batch(1, (7, 2, 15), 4)))
    assert inside(ranks, compilations) == before


@pytest.mark.parametrize("plan", [{"recomputed_layers": 1}, {"expert_parallel": 2, "training": Limits(4096, 1)}])
def test_the_load_counts_each_token_of_the_mini_batch_once(pool, plan):
    """Three sequences on two ranks, so that one runs a filler where a micro-batch holds one."""
    folder = tiny("qwen3_moe", num_experts=16)
    batch = whole(random_batch(prompt_lengths=(4, 2, 3), n=1, longest=4))
    model = plain_model(folder)
    tokens = torch.zeros(2, 16)
    for prompt, response in zip(batch.prompts(), batch.split(batch.response_ids), strict=True):
        fed = torch.cat([prompt, response[:-1]]).long()
        for layer, logits in enumerate(model(fed[None], output_router_logits=True).router_logits):
            tokens[layer] += logits.topk(2).indices.flatten().bincount(minlength=16)
    peaks = tokens.amax(1) / tokens.mean(1)
    expected = {
        "experts/max_load": float(peaks.mean()),
        "experts/max_load_of_worst_layer": float(peaks.max()),
        "experts/idle_share": float((tokens == 0).float().mean()),
    }
    assert start_actor(pool(2), folder, **plan).backward(batch).shared == pytest.approx(expected)


def run_settings(folder, expert_parallel, steps, changes=None):
    layout = {"expert_parallel_size": expert_parallel}
    contents = ["model", "optimizer", "hf_model"]
    settings = {
        "A.model.path": str(tiny("qwen3_moe", num_experts=6)),
        "A.actor": {"fsdp_config": layout, "use_kl_loss": True, "checkpoint.save_contents": contents},
        "A.actor.optim.lr": 1e-4,
        "A.ref.fsdp_config": layout,
        "A.rollout.calculate_log_probs": True,
        "critic": {"fsdp": layout, "checkpoint.save_contents": contents},
        "trainer.save_freq": 1,
        "trainer.total_training_steps": steps,
    }
    return toy_settings(folder, settings | (changes or {}))


def assert_same_runs(found, expected):
    for name in ("actor/grad_norm", "critic/grad_norm", "actor/kl_loss"):
        assert column(found, name) == pytest.approx(column(expected, name), rel=2e-3, abs=1e-6)
    assert min(column(found, "actor/grad_norm")) > 0
    assert max(column(found, "training/rollout_log_probs_diff_mean")) < 1e-4


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_run_resumes_on_another_layout_and_exports(pool, tmp_path, messages, ranks):
    """From divided experts to one rank, and back."""
    several, one = pool(ranks), pool(1)
    steps = {}
    for step, devices in enumerate((several, one, several), start=1):
        with devices.borrowed():
            steps |= train(devices, run_settings(tmp_path / "resumed", 2, step))
    assert f"Actor: sharded over {ranks}, expert parallelism 2" in messages.text
    assert list(steps) == [1, 2, 3]
    assert min(column(steps, "actor/experts/max_load")) > 1
    assert_same_runs(steps, train(one, run_settings(tmp_path / "whole", 1, 3)))

    resumed, whole_run = (tmp_path / name / "run/global_step_3/actor" for name in ("resumed", "whole"))
    stored = saved_tensors(resumed)
    assert_equal(stored, saved_tensors(whole_run), 5e-5)
    for name, parameter in plain_model(resumed / "huggingface").named_parameters():
        assert torch.equal(parameter, stored[f"model.{name}"])


FEATURES = {
    "a critic and Ulysses": {
        "algorithm.adv_estimator": "gae",
        "A.actor.ulysses_sequence_parallel_size": 2,
        "critic.ulysses_sequence_parallel_size": 2,
    },
    "LoRA": {"A.model.lora_rank": 4, "A.actor.optim.lr": 1e-2},
}


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
def test_expert_parallelism_combines_with(pool, tmp_path, feature):
    found = train(pool(2), run_settings(tmp_path / "divided", 2, 2, FEATURES[feature]))
    assert_same_runs(found, train(pool(1), run_settings(tmp_path / "alone", 1, 2, FEATURES[feature])))


@pytest.mark.slow
def test_vllm_follows_divided_experts(pool, tmp_path):
    changes = {"A.rollout.name": "vllm", "A.actor.optim.lr": 1e-2}
    steps = train(pool(2, vllm="experts"), run_settings(tmp_path, 2, 2, changes))
    assert min(column(steps, "actor/grad_norm")) > 0
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < 1e-3


@pytest.mark.slow
def test_a_separate_pool_follows_divided_experts(pool, tmp_path):
    changes = {
        "trainer.v1": {"trainer_mode": "separate_async", "sampler.max_off_policy_threshold": 1},
        "A.rollout": {"nnodes": 1, "n_gpus_per_node": 1},
        "A.actor.optim.lr": 1e-2,
    }
    steps = train(pool(2), run_settings(tmp_path, 2, 2, changes))
    assert min(column(steps, "actor/grad_norm")) > 0
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < 1e-4
