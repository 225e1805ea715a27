"""Features that packed training is known to lack, each with its reason. models/admission.py finds the unknown ones."""

from typing import Any

from verl_like.models.families import family_of
from verl_like.models.vision import has_vision


def unsupported_in_config(config: Any) -> str | None:
    if not _is_one_decoder(config):
        return "it is not one decoder, nor a vision model of a supported family"
    text = config.get_text_config()
    if getattr(config, "quantization_config", None):
        return "its weights are quantized"
    if text.per_layer_attributes:
        return f"its layers differ in {min(text.per_layer_attributes)} (per_layer_config)"
    if getattr(text, "kv_lora_rank", None):
        return "latent attention is not supported"
    layer_types = set(getattr(text, "layer_types", None) or ())
    stateful_types = layer_types - {"full_attention", "sliding_attention", *family_of(config).layer_types}
    if stateful_types:
        return f"its {min(stateful_types)} layers would carry state from one packed sequence to the next"
    if not hasattr(text, "num_attention_heads"):
        return "its config names no attention heads"
    for rope_type in _rope_types(text):
        if rope_type in ("dynamic", "longrope"):
            return f"its {rope_type} rotary scaling depends on the longest sequence"
    return None


def unsupported_in_layers(model: Any) -> str | None:
    if not model.is_backend_compatible():
        return "its layers do not all go through transformers' attention interface"
    if any(name.endswith("sinks") for name, _ in model.named_parameters()):
        return "attention sinks are not supported"
    return None


def _is_one_decoder(config: Any) -> bool:
    if config.is_encoder_decoder:
        return False
    return has_vision(config) or config.get_text_config(decoder=True) is config


def _rope_types(config: Any) -> list[str | None]:
    """A config has one set of rotary parameters, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return [parameters.get("rope_type") for parameters in (rope, *by_layer_type)]
