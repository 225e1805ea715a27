"""Llama's block, which Mistral, Qwen2 and Qwen3 share, on our own kernels. It needs no compilation by torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verl_like.models import llama
from verl_like.models.attention import AttentionRule
from verl_like.models.families import head_layout
from verl_like.rollout.native.fused_experts import has_qwen3_mixture, mixture
from verl_like.rollout.native.kernels.pointwise import HeadRule, add_and_norm, rotated_heads
from verl_like.rollout.native.kernels.projection import project, project_gated


def has_llama_blocks(model: Any) -> bool:
    """Here, the MLP may also be a mixture."""
    return llama.has_llama_blocks(model) or has_qwen3_mixture(model)


@dataclass(frozen=True)
class _Block:
    module: Any
    rule: HeadRule
    scoring: AttentionRule


class FusedBlocks:
    """Reads the weights of a model that `fuse_projections` has been applied to."""

    @torch.no_grad()
    def __init__(self, model: Any, max_length: int) -> None:
        self._decoder = model.get_decoder()
        self._config = model.config
        rotations = self._rotations(max_length)
        self._blocks = [self._block(module, rotations) for module in self._decoder.layers]

    def __call__(self, input_ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """[tokens] to the final hidden states, [tokens, hidden]."""
        epsilon = self._config.rms_norm_eps
        residual = self._decoder.embed_tokens(input_ids)
        update = None
        for block in self._blocks:
            attention = block.module.self_attn
            mlp = block.module.mlp
            hidden = add_and_norm(residual, update, block.module.input_layernorm.weight, epsilon)
            query, key, value = rotated_heads(project(hidden, attention.q_proj.fused.weight), positions, block.rule)
            hidden = attend(attention, query, key, value, block.scoring).flatten(1)
            update = project(hidden, attention.o_proj.weight)
            hidden = add_and_norm(residual, update, block.module.post_attention_layernorm.weight, epsilon)
            if hasattr(mlp, "experts"):
                update = mixture(mlp, hidden)
            else:
                hidden = project_gated(hidden, mlp.gate_proj.fused.weight)
                update = project(hidden, mlp.down_proj.weight)
        return add_and_norm(residual, update, self._decoder.norm.weight, epsilon)

    def _rotations(self, max_length: int) -> Tensor:
        """From the model's own rotary embedding, whose two halves are equal."""
        like = self._decoder.norm.weight
        cosines, sines = self._decoder.rotary_emb(like, torch.arange(max_length, device=like.device)[None])
        half = cosines.shape[-1] // 2
        return torch.cat([cosines[0, :, :half], sines[0, :, :half]], 1)

    def _block(self, module: Any, rotations: Tensor) -> _Block:
        attention = module.self_attn
        heads, kv_heads, _ = head_layout(self._config)
        normed = hasattr(attention, "q_norm")
        rule = HeadRule(
            heads=heads,
            kv_heads=kv_heads,
            bias=attention.q_proj.fused.bias,
            query_norm=attention.q_norm.weight if normed else None,
            key_norm=attention.k_norm.weight if normed else None,
            epsilon=self._config.rms_norm_eps,
            rotations=rotations,
        )
        return _Block(module, rule, llama.attention_rule(attention))
