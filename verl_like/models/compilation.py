"""torch.compile, set up so that a new number of tokens never compiles again."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from verl_like.parallel.torch_private import configure_compiler, mark_rows_dynamic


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
