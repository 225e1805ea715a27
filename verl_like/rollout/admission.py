"""Which engines can serve a model."""

import os
from dataclasses import replace
from importlib.util import find_spec

from verl_like.config import Config
from verl_like.errors import InputError
from verl_like.models.source import ModelSource
from verl_like.planning.plan import ModelShape
from verl_like.rollout.native.admission import why_not_native
from verl_like.rollout.vllm.process import SETTINGS


def with_engines(config: Config, source: ModelSource, shape: ModelShape) -> ModelShape:
    """The shape, with what the planner needs to choose an engine."""
    if config.rollout.quantization and source.config().model_type == "gpt_oss":
        raise InputError("actor_rollout_ref.rollout.quantization: vLLM cannot take new weights of gpt-oss in 8 bits.")
    if config.rollout.name == "vllm":
        return shape
    if shape.traits.stock_attention:
        reason: str | None = "it runs only packed models"
    else:
        reason = why_not_native(source, check=config.trainer.check_models)
    if reason is None:
        return shape
    in_vllm = config.rollout.name not in ("native", "hf") and _in_vllm(source)
    return replace(shape, traits=replace(shape.traits, why_not_native=reason, in_vllm=in_vllm))


def _in_vllm(source: ModelSource) -> bool:
    if not find_spec("vllm"):
        return False
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    from vllm import ModelRegistry

    return not set(ModelRegistry.get_supported_archs()).isdisjoint(source.config().architectures or ())
