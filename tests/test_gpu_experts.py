"""Mixtures of experts on a GPU: the kernels, grouped products without host syncs, and CUDA graphs."""

import pytest
import torch

from support import engines
from support.batches import plain_update, random_batch, relative_error, whole
from support.engines import generate, log_prob_gaps, make_requests, native_engine, tokens_of
from support.experts import (
    check_expert_kernels,
    check_top_experts,
    experts_module,
    largest_gradient_error,
    random_layer,
)
from support.models import tiny
from support.workers import start_actor
from verl_like.controller import ResourcePool
from verl_like.models.grouped_products import GROUPED_CAPABILITIES
from verl_like.planning.plan import Limits
from verl_like.rollout.engine import Sampling

pytestmark = pytest.mark.gpu
# Tokens, experts, experts per token, the hidden size and an expert's width.
FEW_TOKENS = (37, 16, 4, 256, 128)
MANY_TOKENS = (3001, 16, 4, 256, 128)
ODD_WIDTHS = (700, 5, 2, 100, 36)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_the_kernels_equal_a_plain_loop(dtype, tolerance):
    sizes = [(tokens, *FEW_TOKENS[1:]) for tokens in (1, 37, 150, 3001)]
    check_expert_kernels("cuda", dtype, tolerance, sizes)
    check_top_experts("cuda")


@pytest.mark.parametrize("size", [FEW_TOKENS, MANY_TOKENS, ODD_WIDTHS])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_gradients_equal_a_plain_loop(size, dtype, tolerance):
    error = largest_gradient_error(size, "cuda", dtype)
    print(size, dtype, error)
    assert error < tolerance


def test_a_forward_and_backward_pass_never_wait_for_the_device():
    if torch.cuda.get_device_capability()[0] not in GROUPED_CAPABILITIES:
        pytest.skip("this GPU loops over the experts for the weights' gradients")
    hidden, chosen, weights, gate_up, down = random_layer(*MANY_TOKENS, "cuda", torch.bfloat16)
    module = experts_module(gate_up.bfloat16(), down.bfloat16())
    torch.cuda.set_sync_debug_mode("error")
    try:
        module(hidden.bfloat16().requires_grad_(), chosen, weights).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert module.down_proj.grad.any()


def test_compiled_and_recomputed_blocks_give_the_plain_gradient(cluster):
    """Every token takes every expert, so that bfloat16 changes no route."""
    folder = tiny("qwen3_moe", head_dim=128, num_experts_per_tok=4)
    batch = whole(random_batch(longest=60).keep(["advantages", "ref_log_probs"]))
    _, _, gradients = plain_update(folder, batch)
    plan = {"compile": True, "keep_gathered": True, "recomputed_layers": 1, "training": Limits(256)}
    with ResourcePool("cuda", 1, 1) as pool:
        actor = start_actor(pool, folder, dtype="bfloat16", **plan)
        assert actor.backward(batch).shared["experts/max_load"] == 1
        error = relative_error(actor.gradients()[0], gradients)
    print(error)
    assert error < 0.04


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_greedy_output_in_graphs_equals_transformers(family):
    """The first runs on fused blocks, and the second on compiled ones."""
    requests = make_requests((1, 7, 70), 2, 40)
    engine = native_engine(family, "cuda", max_length=256, cache_tokens=1024, max_requests=8, graphs=True)
    assert tokens_of(generate(engine, requests)) == engines.transformers_greedy(tiny(family), requests)


def test_bfloat16_graphs_are_close_to_the_plain_model():
    requests = make_requests((5, 70), 40, 24, Sampling(ignore_eos=True))
    engine = native_engine("qwen3_moe", "cuda", dtype="bfloat16", max_length=256, max_requests=96, graphs=True)
    gap = log_prob_gaps(tiny("qwen3_moe"), requests, generate(engine, requests)).mean()
    print(gap)
    assert gap < 0.02
