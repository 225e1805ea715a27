"""The arguments that make vLLM build the model which the trainer holds."""

from functools import partial
from typing import Any

from transformers import PreTrainedConfig

from verl_like.models.families import family_of
from verl_like.models.quantized import drop_quantization
from verl_like.models.source import ModelSource


def family_arguments(source: ModelSource) -> dict[str, Any]:
    config = source.config()
    return family_of(config).vllm_arguments(config.get_text_config())


def config_overrides(source: ModelSource, max_length: int, users: dict[str, Any] | None = None) -> Any:
    """vLLM's `hf_overrides`. The user's own come after ours."""
    return partial(_overridden, source, max_length, users or {})


def _overridden(source: ModelSource, max_length: int, users: dict[str, Any], config: Any) -> Any:
    if config.architectures == [""]:  # vLLM first asks, with an empty config, whether the model type changes
        config.model_type = users.get("model_type", config.model_type)
        return config
    source.apply_overrides(config)
    drop_quantization(config)
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic" and max_length > text.max_position_embeddings:
        rope["max_trained_positions"] = text.max_position_embeddings
        text.max_position_embeddings = max_length
    config = family_of(config).vllm_config(config)
    for name, value in users.items():
        present = getattr(config, name, None)
        setattr(config, name, _merged(present, value) if isinstance(present, PreTrainedConfig) else value)
    return config


def _merged(present: Any, value: Any) -> Any:
    """Within a sub-config, vLLM merges at every depth."""
    if not isinstance(value, dict):
        return value
    if isinstance(present, dict):
        return present | {name: _merged(present.get(name), inner) for name, inner in value.items()}
    if isinstance(present, PreTrainedConfig):
        present.update({name: _merged(getattr(present, name, None), inner) for name, inner in value.items()})
        return present
    return value
