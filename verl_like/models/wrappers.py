"""A multimodal wrapper holds a decoder and encoders for images or sound. Files and engines know it as a whole."""

from typing import Any

from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText


def is_wrapper(config: Any) -> bool:
    return config.get_text_config() is not config


def language_model_factory(config: Any) -> Any:
    """The class of transformers that builds the whole published model."""
    if is_wrapper(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def body_of(model: Any) -> Any:
    """All of a model but its output layer. Llama 4's `base_model` still includes that."""
    if model.base_model is not model:
        return model.base_model
    return getattr(model, "language_model", model).model


def encoder_names(model: Any) -> list[str]:
    """The modules that text does not pass through, by their names in the model."""
    decoder = model.get_decoder()
    if not is_wrapper(model.config) or decoder in (model, model.base_model):
        return []
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    return [
        prefix + name
        for name, part in model.base_model.named_children()
        if decoder not in part.modules() and part not in heads
    ]


def encoders(model: Any) -> list[nn.Module]:
    return [model.get_submodule(name) for name in encoder_names(model)]


def remove_encoders(model: Any) -> None:
    for name in encoder_names(model):
        delattr(model.base_model, name.rpartition(".")[2])
