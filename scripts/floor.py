"""The least time that each phase of a synchronous GRPO step can take, by arithmetic."""

from dataclasses import dataclass

import numpy as np

from verl_like.planning.plan import ExpertShape, ModelShape

BYTES = 2  # bfloat16


@dataclass(frozen=True)
class Rates:
    """What a card really reaches: in one large bfloat16 matrix product, and in one large copy."""

    flops: float
    bytes: float


def floors(
    shape: ModelShape, lengths: np.ndarray, prompt_tokens: int, updates: int, reference: bool, rates: Rates
) -> dict[str, float]:
    """Seconds, under the names of the `timing_s/` metrics. `lengths` is [prompts, responses to each]."""
    prompts = len(lengths)
    prompt_pairs = prompts * prompt_tokens**2 / 2
    response_pairs = float((lengths * (prompt_tokens + lengths / 2)).sum())
    prefill = shape.forward_flops(prompts * prompt_tokens, prompt_pairs, 0) / rates.flops
    forward = prefill + shape.forward_flops(lengths.sum(), response_pairs, lengths.sum()) / rates.flops
    phases = {
        "gen": prefill + _decoding(shape, lengths, prompt_tokens, rates),
        "old_log_prob": forward * (updates - 1) / updates,  # the first update computes its own
        "update_actor": 3 * forward,
    }
    if reference:
        phases["ref"] = forward
    return phases | {"step": sum(phases.values())}


def _decoding(shape: ModelShape, lengths: np.ndarray, prompt_tokens: int, rates: Rates) -> float:
    """Each position reads the weights once or is bound by FLOPs, and reads the cache, each group's prompt once."""
    positions = np.arange(lengths.max())
    running = lengths[:, :, None] > positions
    rows = running.sum((0, 1))
    groups = running.any(1).sum(0)
    weights = shape.active_parameters + shape.vocabulary * shape.hidden
    reading_weights = (weights + _further_experts(shape.experts, rows)) * BYTES / rates.bytes
    multiplying = 2 * weights * rows / rates.flops
    products = np.maximum(reading_weights, multiplying)
    cached_tokens = groups * prompt_tokens + rows * positions
    cache_bytes = cached_tokens * 2 * shape.attention_layers * shape.kv_heads * shape.head_dim * BYTES
    state_bytes = 2 * rows * shape.state_bytes  # read, and written
    return float((products + (cache_bytes + state_bytes) / rates.bytes).sum())


def _further_experts(experts: ExpertShape, rows: np.ndarray) -> np.ndarray | int:
    """The parameters that so many rows use beyond those of one row, if each chooses its experts at random."""
    if not experts.count:
        return 0
    share_of_one = experts.per_token / experts.count
    share_of_all = 1 - (1 - share_of_one) ** rows
    return experts.parameters * (share_of_all - share_of_one)
