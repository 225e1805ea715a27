"""The one function that every mixture's experts run, registered with transformers.

It sorts the tokens by expert, and multiplies all experts' rows in one grouped product for each weight.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.moe import ExpertsInterface

from verl_like.models.grouped_products import Rearranged, grouped_product, sorted_routes
from verl_like.models.transformers_private import choose_experts_function, gated_activation
from verl_like.parallel.expert_exchange import ExpertExchange

IMPLEMENTATION = "verl_like"
WEIGHTS = {"gate_up_proj", "gate_up_proj_bias", "up_proj", "up_proj_bias", "down_proj", "down_proj_bias"}


def use_grouped_products(model: nn.Module) -> None:
    """Experts with more than two products and an activation, such as a norm, stay on transformers' code."""
    modules: list[Any] = [module for module in model.modules() if _follows_experts_interface(module)]
    if not all(_is_plain(module) for module in modules):
        return
    for module in modules:
        choose_experts_function(module, IMPLEMENTATION)
        module.register_buffer("route_ends", torch.zeros(len(module.down_proj), dtype=torch.int64), persistent=False)


def experts_of(model: nn.Module) -> list[Any]:
    """Each layer's module of experts, where they run on grouped products.

    Its buffer `route_ends` adds up the `ends` of all calls, which shows how many tokens each expert got.
    """
    return [module for module in model.modules() if hasattr(module, "route_ends")]


def _follows_experts_interface(module: Any) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def _is_plain(module: Any) -> bool:
    names = {name for name, _ in module.named_parameters()}
    return names <= WEIGHTS and not getattr(module, "has_post_expert_norm", False)


def _routed(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """[tokens, hidden], and [tokens, k] twice. Some families pass them by these names."""
    tokens, k = top_k_index.shape
    order, places, ends = sorted_routes(top_k_index, experts.route_ends.shape[0])
    experts.route_ends.add_(ends)
    rows = Rearranged.apply(hidden_states, order // k, places.view(tokens, k))
    outputs_of = _on_their_ranks if hasattr(experts, "expert_group") else _outputs
    rows = Rearranged.apply(outputs_of(experts, rows, ends), places, order[:, None])
    weighted = rows.view(tokens, k, -1) * top_k_weights[:, :, None]
    return weighted.sum(1).to(hidden_states.dtype)


ExpertsInterface.register(IMPLEMENTATION, _routed)


@torch.compiler.disable
def _on_their_ranks(experts: Any, rows: Tensor, ends: Tensor) -> Tensor:
    """Under expert parallelism. Rows arrive rank by rank, so they are sorted once more."""
    exchange = ExpertExchange(ends, experts.expert_group)
    order, places, own_ends = sorted_routes(exchange.expert_of_each_row(), exchange.own_experts)
    arrived = Rearranged.apply(exchange.to_experts(rows), order, places[:, None])
    outputs = _outputs(experts, arrived, own_ends)
    return exchange.to_tokens(Rearranged.apply(outputs, places, order[:, None]))


def _outputs(experts: Any, rows: Tensor, ends: Tensor) -> Tensor:
    if experts.has_gate:
        inner = gated_activation(experts, _linear(experts, "gate_up_proj", rows, ends))
    else:
        inner = experts.act_fn(_linear(experts, "up_proj", rows, ends))
    return _linear(experts, "down_proj", inner, ends)


def _linear(experts: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    weight = _own_experts(getattr(experts, name))
    outputs = grouped_product(rows.to(weight.dtype), weight, ends, experts.is_transposed)
    if not experts.has_bias:
        return outputs
    places = torch.arange(rows.shape[0], dtype=ends.dtype, device=ends.device)
    expert_of_each_row = torch.bucketize(places, ends, right=True)
    bias = _own_experts(getattr(experts, f"{name}_bias"))
    # Through float32, so that the rows' gradients add up in float32.
    return outputs + bias.float().index_select(0, expert_of_each_row).to(outputs.dtype)


def _own_experts(parameter: Tensor) -> Tensor:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter
