"""How a model's blocks run: compiled or not, with their activations kept, recomputed or offloaded."""

import contextlib
import copy
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from verl_like.models.anchor import anchored
from verl_like.models.compilation import fast_forward
from verl_like.planning.plan import ModelPlan


def blocks_of(model: Any) -> nn.ModuleList:
    """If no list has the config's number of layers, the one with the most parameters."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    largest = max(lists, key=lambda modules: sum(parameter.numel() for parameter in modules.parameters()))
    return next((modules for modules in lists if len(modules) == count), largest)


def arrange_blocks(model: Any, plan: ModelPlan) -> None:
    """Recomputation is our own, because transformers' needs training mode and would bring dropout with it."""
    for index, block in enumerate(blocks_of(model)):
        function = type(block).forward
        if plan.compile:
            function = fast_forward(model, block)
        forward = partial(function, block)
        if index < plan.recomputed_layers:
            forward = partial(_recomputed, forward, plan.offload_activations)
        optional = _optional_modules(block)
        if optional:
            forward = partial(_with_every_gradient, forward, optional)
        block.forward = forward


def _optional_modules(block: nn.Module) -> list[nn.Module]:
    """Lists of modules within a block, such as experts. One that gets no token is not called."""
    return [
        module
        for name, module in block.named_modules()
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and ".lora_" not in name
    ]


def _with_every_gradient(
    forward: Callable[..., Any], optional: list[nn.Module], hidden: Tensor, *arguments: Any, **keywords: Any
) -> Any:
    parameters = [parameter for module in optional for parameter in module.parameters()]
    return forward(anchored(hidden, parameters), *arguments, **keywords)


def _recomputed(forward: Callable[..., Any], offload: bool, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    # Gemma 4's blocks fill a shared mapping. A compiled block that found more in it would run another graph.
    mappings = {name: copy.copy(value) for name, value in keywords.items() if isinstance(value, MutableMapping)}
    keywords_by_pass = iter([keywords, keywords | mappings])

    def run(*inputs: Any) -> Any:
        return forward(*inputs, **next(keywords_by_pass))

    with contextlib.ExitStack() as stack:
        if offload:
            stack.enter_context(torch.autograd.graph.save_on_cpu(pin_memory=arguments[0].is_cuda))
        return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
