"""What a family of models may do differently from the rest. The defaults describe a Llama."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def _leave(model_or_config: Any) -> None:
    pass


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...] = ()  # as in config.json: of the text model, and of any wrapper around it
    sees_images: bool = False  # models/vision.py can feed it images, if its config has an image encoder
    tool_format: str = "hermes"  # in which its chat template writes tool calls
    multiplies_logits: bool = False  # by `logits_scaling`; other families divide
    # Entries of `layer_types`, besides full and sliding attention, that work on packed sequences after `prepare`.
    layer_types: tuple[str, ...] = ()
    # Adapts a skeleton to packed sequences, in the trainer and in the native engine. It changes no parameter.
    prepare: Callable[[Any], None] = _leave
    # Lowers the sizes in a text config that models/shrinking.py does not know. It runs after the common ones.
    shrink: Callable[[Any], None] = _leave
