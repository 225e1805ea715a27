"""How a model's blocks run: compiled or not, with their activations kept, recomputed or offloaded."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from verl_like.models.compilation import compile_block
from verl_like.planning.plan import ModelPlan


def blocks_of(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    return next(
        part for part in model.get_decoder().modules() if isinstance(part, nn.ModuleList) and len(part) == count
    )


def arrange_blocks(model: Any, plan: ModelPlan) -> None:
    """Recomputation is our own, because transformers' needs training mode and would bring dropout with it."""
    for index, block in enumerate(blocks_of(model)):
        forward = partial(compile_block(type(block).forward) if plan.compile else type(block).forward, block)
        if index < plan.recomputed_layers:
            forward = partial(_recomputed, forward, plan.offload_activations)
        block.forward = forward


def _recomputed(forward: Callable[..., Any], offload: bool, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    with torch.autograd.graph.save_on_cpu(arguments[0].is_cuda) if offload else contextlib.nullcontext():
        return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False, preserve_rng_state=False)
