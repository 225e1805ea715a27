"""Delta layers on a GPU: the kernels against plain torch in float32, and both engines against transformers."""

import pytest
import torch

from support.batches import error_of, plain_update, random_batch, relative_error, whole
from support.delta_kernels import (
    GROUPS,
    check_convolution,
    check_step,
    in_float32,
    random_inputs,
    segments_of,
)
from support.engines import generate, log_prob_gaps, make_requests, native_engine_of
from support.hybrids import PUBLISHED_WIDTHS, assert_vllm_follows_training, tiny_qwen
from support.workers import start_actor
from verl_like.models.delta_layer import DeltaHeads
from verl_like.models.plain import plain_model
from verl_like.models.recurrence import Recurrence
from verl_like.planning.plan import Limits
from verl_like.rollout.engine import Sampling

pytestmark = pytest.mark.gpu
HEADS = DeltaHeads(2, 128, 4, 128)  # as in the tiny models below, so that the kernels compile once


def test_the_convolution_and_its_gradients_equal_plain_torch():
    check_convolution("cuda", torch.bfloat16, 0.02, HEADS)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_the_decoding_step_equals_plain_torch(dtype, tolerance):
    check_step("cuda", dtype, tolerance, HEADS)


def outputs_and_gradients(recurrence, inputs, upstream):
    output, states = recurrence.run(inputs, all_states=True)
    gradients = torch.autograd.grad(output, inputs[1:], upstream.to(output.dtype))
    return {"output": output, "states": states} | dict(zip(inputs._fields[1:], gradients, strict=True))


@pytest.mark.parametrize("reach", ["all tokens", "responses"])
def test_the_packed_delta_rule_and_its_gradients_equal_plain_torch(reach):
    """With a loss on the responses alone, a prompt's gradient comes only through what it hands to them."""
    torch.manual_seed(0)
    segments = segments_of([*GROUPS, (700, [1000, 63, 257])], "cuda")
    recurrence = Recurrence(segments, taps=4)
    inputs = random_inputs(HEADS, sum(segments.query_lengths), "cuda", torch.bfloat16)
    upstream = torch.randn(len(inputs.mixed), HEADS.values, HEADS.value_dim, device="cuda").bfloat16()
    in_prompts = recurrence.layout.places[: sum(recurrence.layout.prompts.lengths)]
    if reach == "responses":
        upstream[in_prompts] = 0
    found = outputs_and_gradients(recurrence, inputs, upstream)
    expected = outputs_and_gradients(recurrence, in_float32(inputs), upstream)
    errors = {name: error_of(found[name], expected[name]) for name in expected}
    for name in ("mixed", "log_decay", "strength"):
        errors[f"{name} of prompts"] = error_of(found[name][in_prompts], expected[name][in_prompts])
    print({name: round(error, 4) for name, error in errors.items()})
    assert max(errors.values()) < 0.03

    torch.cuda.set_sync_debug_mode("error")  # the host must not wait for the device
    try:
        outputs_and_gradients(Recurrence(segments, taps=4), inputs, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_bfloat16_gradients_are_close_to_the_plain_ones(gpu):
    folder = tiny_qwen("qwen3_5", **PUBLISHED_WIDTHS)
    batch = whole(random_batch(longest=150).keep(["advantages", "ref_log_probs"]))
    outputs, _, gradients = plain_update(folder, batch)
    actor = start_actor(gpu, folder, dtype="bfloat16", recomputed_layers=1, training=Limits(512))
    gap = float((actor.backward(batch).tokens["log_probs"] - outputs["log_probs"]).abs().mean())
    used = {name: gradient for name, gradient in gradients.items() if gradient is not None}
    error = relative_error(actor.gradients()[0], used)
    print(f"log-probs within {gap:.4f}, gradients within {error:.4f}")
    assert gap < 0.03
    assert error < 0.08


@pytest.mark.parametrize(("family", "graphs"), [("qwen3_5", True), ("qwen3_next", False)])
def test_the_native_engine_follows_new_weights_through_sleep(family, graphs):
    plan = {"dtype": "bfloat16", "graphs": graphs, "max_requests": 5, "max_length": 256, "prefill_tokens": 128}
    engine = native_engine_of(tiny_qwen(family, **PUBLISHED_WIDTHS), "cuda", **plan)
    requests = make_requests([130, 1, 70], 3, 40, Sampling(ignore_eos=True))
    for seed in (1, 2):
        folder = tiny_qwen(family, seed, **PUBLISHED_WIDTHS)
        engine.sleep()
        engine.load_weights(plain_model(folder).named_parameters())
        engine.wake()
        gaps = log_prob_gaps(folder, requests, generate(engine, requests))
        print(f"{family}: log-probs within {gaps.mean():.4f} (mean) and {gaps.max():.4f} (max) of float32")
        assert gaps.mean() < 0.04


def test_vllm_follows_training_through_sleep(gpu, tmp_path):
    changes = {
        "trainer.device": "cuda",
        "A.actor.fsdp_config.dtype": "bfloat16",
        "A.actor.use_torch_compile": False,
        "A.rollout.free_cache_engine": True,
    }
    assert_vllm_follows_training(gpu, tmp_path, "qwen3_5_moe", changes)
