"""torch.compile, set up so that a new number of tokens never compiles again."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from verl_like.models.llama import has_llama_blocks
from verl_like.parallel.torch_private import configure_compiler, mark_rows_dynamic


def fast_forward(model: Any, block: Any) -> Callable[..., Any]:
    """For training: a faster equal of `type(block).forward`."""
    is_whole = all(parameter.requires_grad for parameter in block.parameters())  # and so without an adapter
    if is_whole and has_llama_blocks(model):
        return _llama_forward
    return compile_block(type(block).forward)


def _llama_forward(block: Any, hidden_states: Tensor, **keywords: Any) -> Tensor:
    if not hidden_states.is_cuda:
        return compile_block(type(block).forward)(block, hidden_states, **keywords)
    from verl_like.models import llama_training

    return llama_training.forward(block, hidden_states, **keywords)


@cache
def compile_block(forward: Callable[..., Any]) -> Callable[..., Any]:
    """One compilation serves every block of a class, because the block is an argument."""
    configure_compiler()
    return torch.compile(forward, dynamic=True)


@cache
def compile_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only the first axis of each tensor argument varies; Inductor fails on a vocabulary of unknown size."""
    configure_compiler()
    compiled = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.ndim:
                mark_rows_dynamic(argument)
        return compiled(*arguments)

    return call
