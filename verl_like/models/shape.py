"""The sizes of a model that the memory planner needs."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from verl_like.models.blocks import blocks_of
from verl_like.models.families import head_layout
from verl_like.planning.plan import ModelShape


def shape_of(model: Any, vocabulary: int) -> ModelShape:
    """The model's parameters may be on the meta device. `vocabulary` is the number of ids that can be sampled."""
    config = model.config.get_text_config()
    blocks = blocks_of(model)
    block_sizes = [_count(block.parameters()) for block in blocks]
    parameters = _count(model.parameters())
    heads, kv_heads, head_dim = head_layout(config)

    # transformers keeps the weights of all of a layer's experts in one tensor, with the experts on its first axis.
    expert_weights = [parameter for parameter in blocks.parameters() if parameter.ndim == 3]
    experts_per_token = getattr(config, "num_experts_per_tok", None) or 1
    unused_by_a_token = sum(weight.numel() * (1 - experts_per_token / len(weight)) for weight in expert_weights)
    return ModelShape(
        parameters=parameters,
        block_parameters=max(block_sizes),
        root_parameters=parameters - sum(block_sizes),
        active_parameters=int(sum(block_sizes) - unused_by_a_token),
        layers=len(blocks),
        hidden=config.hidden_size,
        intermediate=_mlp_width(config) * experts_per_token,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=min(vocabulary, config.vocab_size),
        logits=config.vocab_size,
        has_experts=bool(expert_weights),
        frozen_parameters=_count(parameter for parameter in model.parameters() if not parameter.requires_grad),
    )


def _mlp_width(config: Any) -> int:
    width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    return width or 4 * config.hidden_size


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
