"""What vLLM reports besides a token's log-prob: the ids that its sampler kept, and the experts that it chose."""

import math
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
from vllm.logprobs import FlatLogprobs
from vllm.model_executor.layers.fused_moe.layer import MoERunner

from verl_like.errors import InputError
from verl_like.extras import END, kept_ids_between
from verl_like.rollout.vllm.private import capture_routes_on_a_cpu


class KeptIds(FlatLogprobs):
    """Takes the place of a request's log-probs, and stores only the sampled token's: all would take 10 kB a token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width
        self._kept_ids = array("i")

    def append_fast(self, token_ids: list[int], logprobs: list[float], ranks: Any, decoded: Iterable[Any]) -> None:
        """The sampled token comes first, and then the likeliest ones. Those that were cut have minus infinity."""
        super().append_fast(token_ids[:1], logprobs[:1], ranks, decoded)
        sampled = token_ids[0]
        self._kept_ids.append(sampled)
        for token, log_prob in zip(token_ids[1 : self._width + 1], logprobs[1:], strict=False):
            if log_prob > -math.inf and token != sampled:
                self._kept_ids.append(token)
        self._kept_ids.append(END)

    def of_first(self, tokens: int) -> np.ndarray:
        return kept_ids_between(np.array(self._kept_ids, np.int32), 0, tokens)


def capture_all_routes(model: Any, on_gpu: bool) -> None:
    """vLLM captures routes in its routers. A kernel that routes by itself would report zeros."""
    for name, layer in model.named_modules():
        if not isinstance(layer, MoERunner) or not layer.routed_experts.quant_method.is_monolithic:
            continue
        if on_gpu:
            raise InputError(
                f"vLLM's kernel for {name} does not report its routes. Set "
                "actor_rollout_ref.rollout.engine_kwargs.vllm.moe_backend=triton, or use another engine."
            )
        capture_routes_on_a_cpu(layer)
