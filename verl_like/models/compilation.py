"""torch.compile, set up so that a new number of tokens never compiles again."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def _configure() -> None:
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    config.skip_fsdp_guards = False  # blocks of one class may differ, in their attention window for one
    config.specialize_float = True
    config.recompile_limit = 64
    shapes.use_duck_shape = False  # sizes that are equal by chance must not be taken as always equal


@cache
def compile_block(forward: Callable[..., Any]) -> Callable[..., Any]:
    """One compilation serves every block of a class, because the block is an argument."""
    _configure()
    return torch.compile(forward, dynamic=True)


@cache
def compile_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only the first axis of each tensor argument varies; Inductor fails on a vocabulary of unknown size."""
    _configure()
    compiled = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.ndim:
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments)

    return call
