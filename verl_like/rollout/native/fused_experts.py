"""Qwen3's mixture of experts on our own kernels, for `fused_blocks`."""

from typing import Any

from torch import Tensor

from verl_like.models.expert_kernels import gated_experts, top_experts
from verl_like.rollout.native.kernels.projection import project


def has_qwen3_mixture(model: Any) -> bool:
    """Its block is Qwen3's, with experts in place of the MLP."""
    if model.config.model_type != "qwen3_moe" or not _is_stock(model):
        return False
    return model.config.hidden_act == "silu" and not model.config.attention_bias


def mixture(mlp: Any, hidden: Tensor) -> Tensor:
    """[slices, rows, hidden], whose sum over the slices is the layer's output."""
    router = mlp.gate
    if _is_stock(router):
        logits = project(hidden, router.weight)
        chosen, weights = top_experts(logits, router.top_k, router.norm_topk_prob, hidden.dtype)
    else:  # models/routers.py has given it another class, which notes its routes or computes in float32
        _, weights, chosen = router(hidden)
    return gated_experts(hidden, chosen, weights, mlp.experts.gate_up_proj, mlp.experts.down_proj)


def _is_stock(module: Any) -> bool:
    return type(module).__module__.startswith("transformers.")
