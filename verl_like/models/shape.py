"""The sizes of a model that the memory planner needs."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from verl_like.models.blocks import blocks_of
from verl_like.models.experts import experts_of
from verl_like.models.families import head_layout
from verl_like.planning.plan import DeltaShape, ExpertShape, ModelShape


def shape_of(model: Any, vocabulary: int) -> ModelShape:
    """The model's parameters may be on the meta device. `vocabulary` is the number of ids that can be sampled."""
    config = model.config.get_text_config()
    blocks = blocks_of(model)
    block_sizes = [_count(block.parameters()) for block in blocks]
    parameters = _count(model.parameters())
    heads, kv_heads, head_dim = head_layout(config)

    expert_weights = _expert_weights(blocks)
    experts_per_token = _experts_per_token(config)
    unused_by_a_token = sum(weight.numel() * (1 - experts_per_token / len(weight)) for weight in expert_weights)
    return ModelShape(
        parameters=parameters,
        block_parameters=max(block_sizes),
        root_parameters=parameters - sum(block_sizes),
        active_parameters=int(sum(block_sizes) - unused_by_a_token),
        layers=len(blocks),
        hidden=config.hidden_size,
        intermediate=_mlp_width(config) * experts_per_token + _shared_width(config),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=min(vocabulary, config.vocab_size),
        logits=config.vocab_size,
        has_experts=bool(expert_weights),
        frozen_parameters=_count(parameter for parameter in model.parameters() if not parameter.requires_grad),
        experts=_expert_shape(experts_of(blocks), experts_per_token),
        delta=_delta_shape(config),
    )


def _expert_weights(blocks: nn.Module) -> list[Tensor]:
    """transformers keeps the weights of all of a layer's experts in one tensor, with the experts on its first axis."""
    modules = [module for module in blocks.modules() if type(module).__name__.endswith("Experts")]
    return [weight for module in modules for weight in module.parameters(recurse=False) if weight.ndim == 3]


def _experts_per_token(config: Any) -> int:
    names = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
    counts = [getattr(config, name, None) for name in names]
    return next((count for count in counts if isinstance(count, int) and count), 1)


def _expert_shape(modules: list[Any], per_token: int) -> ExpertShape:
    if not modules:
        return ExpertShape()
    return ExpertShape(
        count=math.gcd(*(len(module.down_proj) for module in modules)),
        per_token=per_token,
        layers=len(modules),
        layer_parameters=_count(modules[0].parameters()),
    )


def _delta_shape(config: Any) -> DeltaShape:
    if not hasattr(config, "linear_num_value_heads"):
        return DeltaShape()
    values = config.linear_num_value_heads * config.linear_value_head_dim
    return DeltaShape(
        layers=config.layer_types.count("linear_attention"),
        heads=config.linear_num_value_heads,
        channels=2 * config.linear_num_key_heads * config.linear_key_head_dim + values,
        values=values,
        state=values * config.linear_key_head_dim,
        taps=config.linear_conv_kernel_dim,
    )


def _shared_width(config: Any) -> int:
    """Of the experts that every token uses."""
    width = getattr(config, "shared_expert_intermediate_size", None)
    return width or (getattr(config, "n_shared_experts", None) or 0) * _mlp_width(config)


def _mlp_width(config: Any) -> int:
    width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    return width or 4 * config.hidden_size


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
