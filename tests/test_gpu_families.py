"""Sinks, chunks, wide heads and latent attention on the GPU's kernels, in the trainer and in vLLM."""

from functools import partial

import pytest
import torch

from support import families
from support.batches import plain_update, random_batch, relative_error, whole
from support.engines import generate, log_prob_gaps, make_requests
from support.models import EOS, STOP, VOCABULARY
from support.workers import Rollout, start_actor, start_rollout
from verl_like.config.roles import RolloutConfig
from verl_like.models import attention
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Sampling
from verl_like.workers.rollout import RolloutWorker

pytestmark = pytest.mark.gpu
# Heads have their published widths, since the kernels go by those.
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
MODELS = {
    "gpt_oss": families.gpt_oss,
    "deepseek_v3": partial(families.deepseek_v3, num_attention_heads=16, num_key_value_heads=16, **LATENT),
    "llama4": partial(families.llama4, attention_chunk_size=32, head_dim=128),
    "gemma4": partial(families.gemma4_shared, head_dim=256, global_head_dim=512),
}


@pytest.mark.parametrize("window", [None, 7])
def test_sinks_on_flash_attention_agree_with_float32(window):
    torch.manual_seed(0)
    layout = torch.tensor([[200, 9, 1, 33], [0, 0, 0, 0], [0, 200, 200, 0]])
    segments = attention.Segments(*layout, torch.device("cuda"))
    shapes = ((243, 4, 64), (643, 2, 64), (643, 2, 64), (4,))
    inputs = [torch.randn(shape, device="cuda").bfloat16() for shape in shapes]
    inputs[3] += 2
    upstream = torch.randn(shapes[0], device="cuda")

    def run(kernel, dtype):
        parts = [part.to(dtype).detach().requires_grad_() for part in inputs]
        output = kernel(*parts[:3], segments, attention.AttentionRule(0.2, window, None, parts[3])).float()
        return output.detach(), *torch.autograd.grad(output, parts, upstream)

    pairs = zip(
        run(attention.torch_varlen_with_sinks, torch.bfloat16), run(attention.by_segment, torch.float32), strict=True
    )
    errors = [float((actual - expected).norm() / expected.norm()) for actual, expected in pairs]
    print(f"errors of the output, and of the gradients of query, key, value and sinks: {errors}")
    assert max(errors) < 0.03


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("family", MODELS)
def test_bfloat16_gradients_are_close_to_the_plain_ones(gpu, family, compile):
    folder = MODELS[family]()
    batch = whole(random_batch(longest=60).keep(["advantages", "ref_log_probs"]))
    outputs, _, gradients = plain_update(folder, batch)
    gradients = {name: gradient for name, gradient in gradients.items() if gradient is not None}
    actor = start_actor(gpu, folder, dtype="bfloat16", compile=compile, recomputed_layers=99)
    gap = float((actor.backward(batch).tokens["log_probs"] - outputs["log_probs"]).abs().mean())
    found = actor.gradients()[0]
    assert [name for name, gradient in found.items() if not gradient.isfinite().all()] == []
    error = relative_error(found, gradients)
    print(f"{family}: mean gap {gap:.4f}, gradient error {error:.4f}")
    assert gap < 0.05
    assert error < 0.25  # rounding changes some routes


@pytest.mark.parametrize("family", MODELS)
def test_vllm_takes_the_trainers_weights_twice(gpu, family):
    model = MODELS[family]
    arguments = {}
    if family == "deepseek_v3":  # not every build of vLLM has FlashAttention for the published widths
        model = partial(model, qk_nope_head_dim=64)
        arguments = {"attention_backend": "TRITON_MLA"}
    actor = start_actor(gpu, model(), dtype="bfloat16")
    plan = EnginePlan(
        "vllm", "bfloat16", max_length=512, max_requests=4, prefill_tokens=512, cache_bytes=2**28, graphs=True
    )
    config = RolloutConfig(engine_kwargs={"vllm": arguments})
    rollout = Rollout(gpu, RolloutWorker, plan, config, VOCABULARY, (EOS, STOP))
    requests = make_requests((7, 70), 2, 16, Sampling(ignore_eos=True))
    for seed in (0, 1):
        folder = model(seed=seed)
        actor.become(folder)
        gap = log_prob_gaps(folder, requests, generate(rollout, requests)).mean()
        print(f"{family} with the weights of seed {seed}: mean gap {gap:.4f}")
        assert gap < 0.06


def test_the_transformers_engine_serves_an_unpacked_model(gpu):
    start_actor(gpu, families.falcon(), dtype="bfloat16")
    rollout = start_rollout(gpu, name="transformers", dtype="bfloat16", sleep=True)
    requests = make_requests((7, 70), 2, 16, Sampling())
    assert log_prob_gaps(families.falcon(), requests, generate(rollout, requests)).mean() < 0.03
