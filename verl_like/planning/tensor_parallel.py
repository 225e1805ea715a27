"""Splitting the engine of a mixture of experts that is too large for one device."""

import math

from verl_like.config import Config
from verl_like.planning.engine_request import own_pool
from verl_like.planning.plan import Hardware, ModelShape


def larger_tensor_parallel_sizes(config: Config, hardware: Hardware, shape: ModelShape) -> list[int]:
    """To try in turn where the default of 1 does not fit. A size that the user has raised stays as it is."""
    rollout = config.rollout
    can_split = hardware.device == "cuda" and hardware.has_vllm and rollout.name not in ("native", "hf")
    if not can_split or not shape.has_experts or rollout.tensor_model_parallel_size > 1:
        return []
    pool = own_pool(config, hardware) if config.trainer.v1.is_separate else hardware
    most = math.gcd(pool.ranks, shape.heads, shape.delta.heads)
    sizes = [size for size in range(2, most + 1) if most % size == 0]
    return [size for size in sizes if shape.kv_heads % size == 0 or size % shape.kv_heads == 0]


def with_tensor_parallel(config: Config, size: int) -> Config:
    rollout = config.rollout.model_copy(update={"tensor_model_parallel_size": size})
    roles = config.actor_rollout_ref.model_copy(update={"rollout": rollout})
    return config.model_copy(update={"actor_rollout_ref": roles})
