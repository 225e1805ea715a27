"""Routing replay and the sampling mask with CUDA graphs, vLLM's GPU runners and compiled blocks, in bfloat16."""

import pytest

from support.models import tiny
from support.runs import column, toy_settings, train
from verl_like.controller import ResourcePool

pytestmark = pytest.mark.gpu
MASK = {"A.rollout.keep_sampling_mask": True, "A.rollout.top_k": 50, "A.rollout.top_p": 0.8}


def run(folder, changes):
    settings = {
        "A.actor.fsdp_config.dtype": "bfloat16",
        "A.actor.use_torch_compile": False,
        "A.rollout": {"calculate_log_probs": True, "max_num_seqs": 16, "gpu_memory_utilization": 0.05},
        "data.max_response_length": 40,
        "trainer": {"device": "cuda", "check_models": False},
    }
    with ResourcePool("cuda", 1, 1) as pool:
        steps = train(pool, toy_settings(folder, settings | MASK | changes))
    for metrics in steps.values():
        print({name: value for name, value in metrics.items() if "routes" in name or "probs_diff" in name})
    # Without the mask, the gap would be above 0.8.
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < 0.03
    return steps


@pytest.mark.parametrize(("engine", "blocks"), [("native", "eager"), ("native", "compiled"), ("vllm", "eager")])
def test_no_route_differs_under_replay(cluster, tmp_path, engine, blocks):
    changes = {
        "A.model.path": str(tiny("qwen3_moe", num_experts=16, moe_intermediate_size=64, norm_topk_prob=True)),
        "A.model.router_dtype": "fp32",
        "A.model.enable_gradient_checkpointing": True,
        "A.actor.router_replay.mode": "R3",
        "A.actor.use_torch_compile": blocks == "compiled",
        "A.rollout.name": engine,
    }
    steps = run(tmp_path, changes)
    assert min(column(steps, "actor/routes/given")) > 0
    assert column(steps, "actor/routes/differ_as_used") == [0, 0]
    assert max(column(steps, "actor/routes/differ_unaided")) < 0.1  # routes out of place would nearly all differ


def test_the_newer_runner_of_vllm_reports_kept_ids_in_bursts(cluster, tmp_path):
    steps = run(tmp_path, {"A.model.path": str(tiny("llama")), "A.rollout.name": "vllm"})
    assert column(steps, "training/rollout_log_probs_truncated") == [0, 0]
