"""Llama's block for training on a GPU, with its backward pass written out. It needs no compilation by torch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from verl_like.models import gate_product
from verl_like.models import llama_kernels as kernels
from verl_like.models.llama import attention_rule


def forward(
    block: Any,
    hidden_states: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    attend: Callable[..., Tensor],
    **unused: Any,
) -> Tensor:
    """Stands in for the block's own `forward`. [1, tokens, hidden] in and out."""
    attention = block.self_attn
    mlp = block.mlp
    residual, normed = _add_and_norm(hidden_states.squeeze(0), None, block.input_layernorm)
    query, key, value = _heads(attention, normed, position_embeddings)
    mixed = attend(attention, query, key, value, attention_rule(attention))
    update = attention.o_proj(mixed.flatten(1))
    residual, normed = _add_and_norm(residual, update, block.post_attention_layernorm)
    weights = (mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight)
    output = _AddMlp.apply(residual, normed, torch.is_grad_enabled(), *weights)
    return output.unsqueeze(0)


def _add_and_norm(residual: Tensor, update: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    return _AddAndNorm.apply(residual, update, norm.weight, norm.variance_epsilon)


def _heads(attention: Any, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    """Queries, keys and values, as [tokens, heads, dim]."""
    layers = (attention.q_proj, attention.k_proj, attention.v_proj)
    bias = None if attention.q_proj.bias is None else torch.cat([layer.bias for layer in layers])
    projected = _JoinedLinear.apply(hidden, bias, *(layer.weight for layer in layers))
    counts = [layer.out_features // attention.head_dim for layer in layers]
    cosines, sines = position_embeddings
    rotation = kernels.Rotation(cosines[0].contiguous(), sines[0].contiguous(), attention.config.rms_norm_eps)
    norms = (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else (None, None)
    return _Rotated.apply(projected.unflatten(1, (-1, attention.head_dim)), *norms, counts, rotation)


class _AddAndNorm(Function):
    """Gives the residual stream as well, so that one kernel adds up its two gradients."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Any:
        total, normed = kernels.add_and_norm(residual.contiguous(), update, weight, epsilon)
        ctx.save_for_backward(total, weight)
        ctx.epsilon = epsilon
        return total, normed

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        gradient, for_weight = kernels.norm_gradients(total, weight, ctx.epsilon, *upstreams)
        for_update = gradient if ctx.needs_input_grad[1] else None
        return gradient, for_update, for_weight, None


class _JoinedLinear(Function):
    """Several layers as one product. The joined weight is not kept, because FSDP could not release it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, bias: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, *weights)
        return F.linear(hidden, torch.cat(weights), bias)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *weights = ctx.saved_tensors
        (upstream,) = upstreams
        for_bias = upstream.sum(0) if ctx.needs_input_grad[1] else None
        for_weights = (upstream.T @ hidden).split([len(weight) for weight in weights])
        return upstream @ torch.cat(weights), for_bias, *for_weights


class _Rotated(Function):
    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        query_norm: Tensor | None,
        key_norm: Tensor | None,
        counts: list[int],
        rotation: kernels.Rotation,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(projected, query_norm, key_norm)
        ctx.counts = counts
        ctx.rotation = rotation
        query, key, value = projected.split(counts, 1)
        return kernels.rotate(query, query_norm, rotation), kernels.rotate(key, key_norm, rotation), value

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        projected, query_norm, key_norm = ctx.saved_tensors
        query_upstream, key_upstream, value_upstream = upstreams
        query, key, _ = projected.split(ctx.counts, 1)
        gradient = torch.empty_like(projected)
        for_query, for_key, for_value = gradient.split(ctx.counts, 1)
        for_query_norm = kernels.rotation_gradients(query, query_norm, ctx.rotation, query_upstream, for_query)
        for_key_norm = kernels.rotation_gradients(key, key_norm, ctx.rotation, key_upstream, for_key)
        for_value.copy_(value_upstream)
        return gradient, for_query_norm, for_key_norm, None, None


class _AddMlp(Function):
    """Of the three wide tensors it keeps two, and the backward pass overwrites them with their gradients."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, hidden: Tensor, keep: bool, *weights: Tensor) -> Tensor:
        gate_weight, up_weight, down_weight = weights
        if gate_product.suits(hidden, len(gate_weight)):
            gated, *kept = gate_product.gate_product(hidden, torch.cat([gate_weight, up_weight]), keep)
        else:
            kept = [F.linear(hidden, gate_weight), F.linear(hidden, up_weight)]
            gated = kernels.gated(*kept)
        ctx.save_for_backward(hidden, *kept, *weights)
        return torch.addmm(residual, gated, down_weight.T)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        hidden, gate, up, gate_weight, up_weight, down_weight = ctx.saved_tensors
        (upstream,) = upstreams
        for_gate, for_up, gated = kernels.gate_gradients(gate, up, upstream @ down_weight)
        for_hidden = (for_gate @ gate_weight).addmm_(for_up, up_weight)
        return upstream, for_hidden, None, for_gate.T @ hidden, for_up.T @ hidden, upstream.T @ gated
