"""Reinforcement learning for language models on Ray, FSDP2 and vLLM.

    result = verl_like.train(model="Qwen/Qwen3-0.6B", train_data=rows, reward=my_function, adv_estimator="grpo", n=8)

docs/python.md describes the names here. They are stable, and so are the commands, the settings, the stored formats and
the names under "Public interface" in docs/architecture.md. Every other name in this package is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from verl_like.api.public import (
        Estimate,
        Evaluation,
        InputError,
        OutOfMemory,
        Preempted,
        Result,
        RunError,
        WorkerError,
        evaluate,
        export,
        sft,
        shutdown,
        train,
    )

__version__ = "0.1.0"
__all__ = [
    "Estimate",
    "Evaluation",
    "InputError",
    "OutOfMemory",
    "Preempted",
    "Result",
    "RunError",
    "WorkerError",
    "evaluate",
    "export",
    "sft",
    "shutdown",
    "train",
]


def __getattr__(name: str) -> Any:
    """Every reward process and worker imports this package, so it loads nothing until a name is used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("verl_like.api.public"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
