"""The names that `verl_like` offers. Torch, transformers and Ray are imported only when a function is called."""

from verl_like.api.evaluation import evaluate
from verl_like.api.exporting import export
from verl_like.api.pass_rates import Estimate, Evaluation
from verl_like.api.session import shutdown
from verl_like.api.training import Result, sft, train
from verl_like.errors import InputError, OutOfMemory, RunError, WorkerError
from verl_like.trainer.preemption import Preempted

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
