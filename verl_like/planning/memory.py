"""Estimates of what one rank holds, in bytes. docs/performance.md compares them with measured peaks."""

import math
from dataclasses import dataclass

from verl_like.planning.plan import GIB, EnginePlan, ModelPlan, ModelShape

BYTES = {"bfloat16": 2, "float32": 4}
HEAD_CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**24}
PAGE_TOKENS = {"cuda": 64, "cpu": 16}


@dataclass(frozen=True)
class ModelMemory:
    shape: ModelShape
    plan: ModelPlan
    device: str

    @property
    def trained(self) -> bool:
        return self.plan.trained

    @property
    def learnt(self) -> int:
        """Parameters."""
        return (self.shape.parameters - self.shape.frozen_parameters) * self.trained

    @property
    def gradients(self) -> float:
        return self.learnt * BYTES[self.plan.master_dtype] / self.plan.shard_size

    @property
    def weights(self) -> float:
        return self.gradients + (self.shape.parameters - self.learnt) * self._width / self.plan.shard_size

    @property
    def optimizer(self) -> float:
        return 2 * self.gradients

    @property
    def idle(self) -> float:
        """On the device while another role works."""
        if self.plan.compute_from_host:
            return 0
        return self.weights * (not self.plan.offload_weights) + self.optimizer * (not self.plan.offload_optimizer)

    @property
    def host(self) -> float:
        gradients = self.gradients * self.plan.compute_from_host
        return self.weights + self.optimizer - self.idle + gradients + self.offloaded_activations

    @property
    def offloaded_activations(self) -> float:
        per_token = self.shape.layers * self.shape.hidden * self._width
        return self.plan.offload_activations * self.plan.training.tokens * per_token

    @property
    def layer_activations(self) -> int:
        """What one block saves for the backward pass, per token. Compiled blocks recompute their cheap parts."""
        shape = self.shape
        attention = 2 * shape.heads * shape.head_dim + 4 * shape.kv_heads * shape.head_dim
        widths = 4 * shape.hidden + attention + 3 * shape.intermediate
        if not self.plan.compile:
            widths += 6 * shape.hidden + shape.intermediate
        if shape.has_experts:
            widths += 2 * shape.intermediate + 16 * shape.hidden  # the tokens, copied for each of their experts
        return widths * self._width

    @property
    def key_cost(self) -> float:
        return 2 * self.shape.kv_heads * self.shape.head_dim * self._width / self.layer_activations

    def training(self, tokens: int) -> float:
        shape, plan = self.shape, self.plan
        state = 0 if plan.compute_from_host else self.weights + self.gradients + self.optimizer
        if plan.keep_gathered:  # full fp32 gradients; on one rank they take the place of the shards'
            state += 4 * self.learnt - self.gradients * (plan.shard_size == 1)
        inputs = plan.recomputed_layers * shape.hidden * self._width * (not plan.offload_activations)
        kept = shape.layers - plan.recomputed_layers + (2 if plan.recomputed_layers else 0.7)
        activations = tokens * (inputs + kept * self.layer_activations + 6 * shape.hidden * self._width)
        activations += plan.keep_logits * tokens * shape.vocabulary * self._width
        head = self._head + shape.logits * shape.hidden * (4 + self._width)
        block_reduction = shape.block_parameters * (self._width + 8)
        root_reduction = shape.root_parameters * (self._width + 4 + 4 / plan.shard_size)
        return state + self._gathered + block_reduction + max(activations + head, root_reduction)

    def inference(self, tokens: int) -> float:
        state = 0 if self.plan.compute_from_host else self.weights + self.optimizer * (not self.plan.offload_optimizer)
        return state + self._gathered + self._head + 1.2 * tokens * self.layer_activations

    @property
    def _width(self) -> int:
        return BYTES[self.plan.dtype]

    @property
    def _gathered(self) -> float:
        shape = self.shape
        count = shape.parameters if self.plan.keep_gathered else shape.root_parameters + 3 * shape.block_parameters
        return count * self._width

    @property
    def _head(self) -> int:
        return HEAD_CHUNK_LOGITS[self.device] * (2 * self._width if self.device == "cuda" else 20)


@dataclass(frozen=True)
class EngineMemory:
    shape: ModelShape
    plan: EnginePlan
    device: str

    @property
    def weights(self) -> float:
        width, blocks = BYTES[self.plan.dtype], self.shape.parameters - self.shape.root_parameters
        total = self.shape.root_parameters * width + blocks * (1 if self.plan.quantization else width)
        return total / self.plan.tensor_parallel

    @property
    def per_cached_token(self) -> int:
        kv_heads = math.ceil(self.shape.kv_heads / self.plan.tensor_parallel)
        return 2 * self.shape.layers * kv_heads * self.shape.head_dim * BYTES[self.plan.dtype]

    @property
    def graphs(self) -> float:
        """Held by CUDA graphs; vLLM keeps it even while asleep."""
        logits = self.plan.max_requests * self.shape.vocabulary * 6 * (self.plan.name == "native")
        return self.plan.graphs * (GIB / 2 + logits)

    @property
    def workspace(self) -> float:
        shape = self.shape
        prefill = self.plan.prefill_tokens * (8 * shape.hidden + 4 * shape.intermediate) * BYTES[self.plan.dtype]
        sampling = self.plan.max_requests * shape.logits * 18
        sync = 2 * max(shape.block_parameters, shape.logits * shape.hidden) * BYTES[self.plan.dtype]
        return max(prefill + sampling, sync)

    @property
    def idle(self) -> float:
        if self.plan.sleep:
            return self.graphs * (self.plan.name == "vllm")
        return self.weights + self.plan.cache_bytes + self.graphs

    @property
    def generating(self) -> float:
        return self.weights + self.plan.cache_bytes + self.graphs + self.workspace
