"""Attention with sinks on torch's FlashAttention. A sink is one more logit in a head's softmax, with a value of 0."""

from typing import Any

import torch
from torch import Tensor

from verl_like.parallel.torch_private import flash_backward, flash_forward


class AttentionWithSinks(torch.autograd.Function):
    """The kernel runs without the sinks, and its output shrinks by the share of the weight that they take.

    The backward kernel rebuilds the weights from the log-sum-exp. Given the one that includes the sink, and the
    shrunken output, it yields the right gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        layout: tuple[Tensor, Tensor, int, int],
        scale: float,
        window: tuple[int, int],
    ) -> Tensor:
        output, keys_mass = flash_forward(query, key, value, layout, scale, window)  # the mass is [heads, tokens]
        mass = torch.logaddexp(keys_mass, sinks.to(keys_mass.dtype)[:, None])
        output = (output * (keys_mass - mass).exp().T[..., None]).to(query.dtype).contiguous()
        ctx.save_for_backward(query, key, value, sinks, output, mass)
        ctx.options = (layout, scale, window)
        return output

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, mass = ctx.saved_tensors
        upstream = upstreams[0].contiguous()
        gradients = flash_backward(upstream, query, key, value, output, mass, *ctx.options)
        sink_weights = (sinks[:, None] - mass).exp()
        along_output = (upstream.to(mass.dtype) * output).sum(2).T
        for_sinks = -(sink_weights * along_output).sum(1)
        return *gradients, for_sinks.to(sinks.dtype), None, None, None
