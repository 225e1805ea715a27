"""Qwen3's mixture of experts on our own kernels, for `fused_blocks`."""

from typing import Any

from torch import Tensor

from verl_like.models.expert_kernels import gated_experts, top_experts
from verl_like.rollout.native.kernels.projection import project


def mixture(mlp: Any, hidden: Tensor) -> Tensor:
    """[slices, rows, hidden], whose sum over the slices is the layer's output."""
    router = mlp.gate
    if hasattr(router, "tap"):  # routing replay listens to the module
        _, weights, chosen = router(hidden)
    else:
        logits = project(hidden, router.weight)
        chosen, weights = top_experts(logits, router.top_k, router.norm_topk_prob, hidden.dtype)
    return gated_experts(hidden, chosen, weights, mlp.experts.gate_up_proj, mlp.experts.down_proj)
