"""How many devices share one engine."""

import math

from verl_like.config import Config
from verl_like.planning.memory import EngineMemory
from verl_like.planning.plan import EnginePlan, Hardware, ModelShape
from verl_like.planning.settings import ROLES, compute_dtype, group_size

TENSOR_PARALLEL = f"{ROLES}.rollout.tensor_model_parallel_size"


def tensor_parallel_size(config: Config, hardware: Hardware, shape: ModelShape, notes: list[str]) -> int:
    """As it is set. Where it is not, a large mixture is split until half of each device is left for the cache."""
    rollout = config.rollout
    is_open = "tensor_model_parallel_size" not in rollout.model_fields_set
    can_split = hardware.device == "cuda" and hardware.has_vllm and rollout.name not in ("native", "hf")
    if not (is_open and can_split and shape.has_experts):
        return group_size(TENSOR_PARALLEL, rollout.tensor_model_parallel_size, hardware.ranks, notes)

    plan = EnginePlan(dtype=rollout.dtype or compute_dtype(config, hardware), quantization=rollout.quantization)
    weights = EngineMemory(shape, plan).weights
    size = 1
    while weights / size > hardware.device_bytes / 2 and _can_split_in(2 * size, hardware, shape):
        size *= 2
    if size > 1:
        notes.append(f"{TENSOR_PARALLEL} is not set; using {size}, to leave the engine room for its cache.")
    return size


def _can_split_in(size: int, hardware: Hardware, shape: ModelShape) -> bool:
    """Within one node."""
    splits_or_copies_kv_heads = shape.kv_heads % size == 0 or size % shape.kv_heads == 0
    return math.gcd(hardware.ranks_per_node, shape.heads, shape.delta.heads) % size == 0 and splits_or_copies_kv_heads
