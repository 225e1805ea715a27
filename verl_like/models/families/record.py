"""What a family of models may do differently from the rest. The defaults describe a Llama."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

NamedTensors = Iterable[tuple[str, Tensor]]


def _leave(model_or_config: Any) -> None:
    pass


def _same_tensors(model: Any, tensors: NamedTensors) -> NamedTensors:
    return tensors


def _same_config(config: Any) -> Any:
    return config


def _no_fields(config: Any) -> dict[str, Any]:
    return {}


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...] = ()  # as in config.json: of the text model, and of any wrapper around it
    sees_images: bool = False  # models/vision.py can feed it images, if its config has an image encoder
    multiplies_logits: bool = False  # by `logits_scaling`; other families divide
    norms_add_one: bool = False  # its RMSNorm classes scale by 1 + weight
    # Entries of `layer_types`, besides full and sliding attention, that work on packed sequences after `prepare`.
    layer_types: tuple[str, ...] = ()
    # Adapts a skeleton to packed sequences, in the trainer and in the native engine. It changes no parameter.
    prepare: Callable[[Any], None] = _leave
    # Lowers the sizes in a text config that models/shrinking.py does not know. It runs after the common ones.
    shrink: Callable[[Any], None] = _leave
    native_lacks: str | None = None  # what the native engine would need to serve it
    # Its checkpoints bring model code for transformers 4. transformers' own is used, whatever `trust_remote_code` says.
    ships_outdated_code: bool = False
    # Of a text config: fields of the published config.json that transformers drops, and vLLM reads.
    published_fields: Callable[[Any], dict[str, Any]] = _no_fields
    # Changes a config so that vLLM builds the same model from it. It may return a wrapper's text config.
    vllm_config: Callable[[Any], Any] = _same_config
    # Of a text config: further arguments of `vllm.LLM`.
    vllm_arguments: Callable[[Any], dict[str, Any]] = _no_fields
    saved_as_in_memory: bool = False  # its checkpoints hold fused experts, which transformers would cut up on saving
    # Of a model, and its named tensors as transformers saves them: those of the published checkpoints.
    published_tensors: Callable[[Any, NamedTensors], NamedTensors] = _same_tensors
