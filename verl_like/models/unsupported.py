"""What a model's config or layers show that it cannot do, each with its reason. models/admission.py finds the rest."""

from typing import Any

from verl_like.models.families import family_of
from verl_like.models.quantized import METHODS, quantization_of
from verl_like.models.rotary import BY_LENGTH


def why_untrainable(config: Any) -> str | None:
    if config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if not hasattr(config.get_text_config(), "hidden_size"):
        return "its config names no hidden size"
    quantization = quantization_of(config)
    if quantization:
        return (
            f"its weights are quantized with {quantization.get('quant_method')}, and only {' and '.join(METHODS)} load"
        )
    return None


def why_unpackable(model: Any) -> str | None:
    text = model.config.get_text_config()
    layer_types = set(getattr(text, "layer_types", None) or ())
    unknown_types = layer_types - {"full_attention", "sliding_attention", *family_of(model.config).layer_types}
    if unknown_types:
        return f"its {min(unknown_types)} layers would carry state from one packed sequence to the next"
    # A record that names layer types vouches for the others.
    has_interface = model.is_backend_compatible() or family_of(model.config).layer_types
    if not has_interface or not hasattr(text.per_layer_config[0], "num_attention_heads"):
        return "its layers do not all go through transformers' attention interface"
    rope = getattr(text, "rope_parameters", None) or {}
    if any(isinstance(by_type, dict) and by_type.get("rope_type") in BY_LENGTH for by_type in rope.values()):
        return "the rotary scaling of some layers depends on the longest sequence"
    return None
