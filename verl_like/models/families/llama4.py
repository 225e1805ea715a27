"""Llama 4. Rotary layers attend within chunks of positions. The others sharpen their attention with the position."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from verl_like.models.attention import AttentionRule, Segments
from verl_like.models.experts import IMPLEMENTATION
from verl_like.models.families.record import Family


class _GroupedExperts(nn.Module):
    """Llama 4's experts, on the interface that transformers gives those of other families."""

    has_gate = True
    has_bias = False
    is_transposed = True
    act_fn: Any

    def forward(self, rows: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        return ALL_EXPERTS_FUNCTIONS[IMPLEMENTATION](self, rows, experts, weights)

    def _apply_gate(self, gates_and_values: Tensor) -> Tensor:
        gates, values = gates_and_values.chunk(2, -1)
        return values * self.act_fn(gates)


class _Mixture(nn.Module):
    """In transformers, every expert computes every token. A route's weight scales the input, not the output."""

    top_k: int
    router: nn.Module
    experts: nn.Module
    shared_expert: nn.Module

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden.flatten(0, -2)
        scores, logits = self.router(hidden)
        weights, chosen = scores.topk(self.top_k)  # the scores of other experts are 0
        rows = (hidden[:, None] * weights[:, :, None]).flatten(0, 1)
        routed = self.experts(rows, chosen.view(-1, 1), torch.ones_like(weights).view(-1, 1))
        return self.shared_expert(hidden) + routed.unflatten(0, (-1, self.top_k)).sum(1), logits


def _prepare(model: Any) -> None:
    causal_lm = getattr(model, "language_model", model)
    causal_lm.base_model_prefix = "model"  # or `get_decoder` would give the causal model itself
    decoder = model.get_decoder()
    for block in decoder.layers:
        block.self_attn.attn_temperature_tuning = False  # it would count positions from the start of the pack
        if block.is_moe_layer:
            block.feed_forward.__class__ = _Mixture
            block.feed_forward.experts.__class__ = _GroupedExperts
            block.feed_forward.experts.config = decoder.config
    decoder.register_forward_pre_hook(_wrap_attend, with_kwargs=True)


def _wrap_attend(decoder: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    config = decoder.config
    segments = keywords["attend"]
    in_chunks = segments.in_chunks(config.attention_chunk_size) if config.attention_chunk_size else segments
    positions = keywords["position_ids"][0].float()
    query_scales = torch.log1p(torch.floor((positions + 1) / config.floor_scale)) * config.attn_scale + 1
    return arguments, keywords | {"attend": partial(_attend, segments, in_chunks, query_scales)}


def _attend(
    segments: Segments,
    in_chunks: Segments,
    query_scales: Tensor,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rule: AttentionRule,
) -> Tensor:
    if module.config.attn_temperature_tuning and not module.use_rope:
        query = (query * query_scales[:, None, None]).to(query.dtype)
    if module.config.layer_types[module.layer_idx] == "chunked_attention":
        return in_chunks(module, query, key, value, rule)
    return segments(module, query, key, value, rule)


def _shrink(config: Any) -> None:
    config.floor_scale = 3


def _vllm_arguments(config: Any) -> dict[str, Any]:
    """vLLM disregards the config's entry, and tunes only if sequences can exceed 32,768 tokens."""
    return {"override_generation_config": {"attn_temperature_tuning": config.attn_temperature_tuning}}


LLAMA4 = Family(
    ("llama4", "llama4_text"),
    layer_types=("chunked_attention",),
    prepare=_prepare,
    shrink=_shrink,
    vllm_arguments=_vllm_arguments,
    native_lacks="chunked attention",
)
