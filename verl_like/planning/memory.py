"""Estimates of what one rank holds, in bytes. docs/memory.md compares them with measured peaks."""

import math
from dataclasses import dataclass, replace
from typing import Any

from verl_like.planning.plan import GIB, EnginePlan, Hardware, ModelPlan, ModelShape

BYTES = {"bfloat16": 2, "float32": 4}
HEAD_CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**24}
PAGE_TOKENS = {"cuda": 64, "cpu": 16}
UNEVEN_LOAD = 1.5  # the tokens that the busiest rank's experts get under expert parallelism, relative to the mean


def usable_bytes(hardware: Hardware, communicates: bool) -> float:
    """The rest of a device goes to fragmentation, the CUDA context and communication buffers."""
    usable = 0.96 * hardware.device_bytes
    if hardware.device == "cuda":
        usable -= (2.5 if communicates else 1.5) * GIB
    return usable


@dataclass(frozen=True)
class ModelMemory:
    shape: ModelShape
    plan: ModelPlan
    device: str

    def with_plan(self, **changes: Any) -> "ModelMemory":
        return replace(self, plan=replace(self.plan, **changes))

    @property
    def trained(self) -> bool:
        return self.plan.trained

    @property
    def trained_parameters(self) -> int:
        if not self.trained:
            return 0
        return self.shape.parameters - self.shape.frozen_parameters

    @property
    def gradients(self) -> float:
        return self.trained_parameters * BYTES[self.plan.master_dtype] / self.plan.shard_size * self._uneven_shards

    @property
    def weights(self) -> float:
        """Trained weights take as much as their gradients. Frozen ones are kept in the compute type."""
        frozen_parameters = self.shape.parameters - self.trained_parameters
        return self.gradients + frozen_parameters * self._value_bytes / self.plan.shard_size * self._uneven_shards

    @property
    def optimizer(self) -> float:
        return 2 * self.gradients

    @property
    def idle(self) -> float:
        """On the device while another role works."""
        if self.plan.compute_from_host:
            return 0
        if self.plan.offload_weights:
            return self._resident_optimizer
        return self.weights + self._resident_optimizer

    @property
    def host(self) -> float:
        total = self.weights + self.optimizer - self.idle + self.plan.teacher_host_bytes
        if self.plan.compute_from_host:
            total += self.gradients
        if self.plan.offload_activations:
            total += self.plan.training.tokens * self.shape.layers * self._hidden_state
        return total

    @property
    def layer_activations(self) -> int:
        """What one block saves for the backward pass, per token. Compiled blocks recompute their cheap parts."""
        shape = self.shape
        attention = 2 * shape.heads * shape.head_dim + 4 * shape.kv_heads * shape.head_dim
        attention = max(attention, 2 * shape.delta.channels + 4 * shape.delta.values)
        values = 4 * shape.hidden + attention + 3 * shape.intermediate
        if not self.plan.compile:
            values += 6 * shape.hidden + shape.intermediate + 6 * shape.delta.values
        copies = shape.experts.per_token * shape.hidden  # of a token, one for each of its experts
        values += 2 * copies  # the experts' inputs and outputs
        if self.plan.expert_parallel > 1:  # the experts' part is not compiled there
            values += int(UNEVEN_LOAD * (copies + 4 * shape.intermediate)) - (copies + 3 * shape.intermediate)
        if shape.has_experts and not shape.experts.count:
            values += 2 * shape.intermediate + 16 * shape.hidden
        return values * self._value_bytes

    @property
    def key_cost(self) -> float:
        keys_and_values = 2 * self.shape.kv_heads * self.shape.head_dim * self._value_bytes
        return keys_and_values / self.layer_activations

    def training(self, tokens: int) -> float:
        """The peak of an update with micro-batches of this many tokens."""
        shape = self.shape
        head_gradient = shape.logits * shape.hidden * (4 + self._value_bytes)
        backward_pass = self._activations(tokens) + (self._head_chunk + head_gradient)
        block_reduction = self._gathered_block * (self._value_bytes + 8)
        root_reduction = shape.root_parameters * (self._value_bytes + 4 + 4 / self.plan.shard_size)
        # The root's gradients are reduced last, when the activations are gone.
        return self._training_state + self._gathered + block_reduction + max(backward_pass, root_reduction)

    def inference(self, tokens: int) -> float:
        """The peak of a pass without gradients over this many tokens."""
        state = 0 if self.plan.compute_from_host else self.weights + self._resident_optimizer
        unpacked = self.shape.traits.stock_bytes(tokens, self.shape.logits, self.shape.heads, layers=1)
        return state + self._gathered + self._head_chunk + 1.2 * tokens * self.layer_activations + unpacked

    def _activations(self, tokens: int) -> float:
        plan = self.plan
        recomputed_inputs = 0 if plan.offload_activations else plan.recomputed_layers * self._hidden_state
        working_layers = 2 if plan.recomputed_layers else 0.7  # what the backward pass of one block needs
        kept_layers = self.shape.layers - plan.recomputed_layers + working_layers
        total = tokens * (recomputed_inputs + kept_layers * self.layer_activations + 6 * self._hidden_state)
        total += self.shape.traits.stock_bytes(tokens, self.shape.logits, self.shape.heads, kept_layers)
        if plan.keep_logits:
            total += tokens * self.shape.vocabulary * self._value_bytes
        return total

    @property
    def _training_state(self) -> float:
        state = 0 if self.plan.compute_from_host else self.weights + self.gradients + self.optimizer
        if self.plan.keep_gathered:
            state += 4 * self._gathered_gradients  # whole gradients, in float32
            if self.plan.shard_size == 1:  # they take the place of the shards' gradients
                state -= self.gradients
        return state + self.plan.teacher_bytes

    @property
    def _resident_optimizer(self) -> float:
        return 0 if self.plan.offload_optimizer else self.optimizer

    @property
    def _value_bytes(self) -> int:
        return BYTES[self.plan.dtype]

    @property
    def _hidden_state(self) -> int:
        """Of one token."""
        return self.shape.hidden * self._value_bytes

    @property
    def _gathered(self) -> float:
        if self.plan.keep_gathered:
            return (self.shape.parameters - self._experts_elsewhere * self.shape.experts.layers) * self._value_bytes
        return (self.shape.root_parameters + 3 * self._gathered_block) * self._value_bytes

    @property
    def _gathered_block(self) -> int:
        return self.shape.block_parameters - self._experts_elsewhere

    @property
    def _gathered_gradients(self) -> int:
        if self.trained_parameters < self.shape.experts.parameters:  # LoRA leaves the experts frozen
            return self.trained_parameters
        return self.trained_parameters - self._experts_elsewhere * self.shape.experts.layers

    @property
    def _experts_elsewhere(self) -> int:
        """The parameters of one layer that this rank never gathers."""
        parameters = self.shape.experts.layer_parameters
        return parameters - parameters // self.plan.expert_parallel

    @property
    def _uneven_shards(self) -> float:
        """The largest shard relative to the mean. Shards hold whole experts, so some ranks may get more."""
        experts = self.shape.experts
        if not experts.count:
            return 1
        excess = math.ceil(experts.count / self.plan.shard_size) * self.plan.shard_size / experts.count - 1
        return 1 + excess * experts.parameters / self.shape.parameters

    @property
    def _head_chunk(self) -> int:
        bytes_per_logit = 2 * self._value_bytes if self.device == "cuda" else 20
        return HEAD_CHUNK_LOGITS[self.device] * bytes_per_logit


@dataclass(frozen=True)
class EngineMemory:
    shape: ModelShape
    plan: EnginePlan

    def with_plan(self, **changes: Any) -> "EngineMemory":
        return replace(self, plan=replace(self.plan, **changes))

    @property
    def weights(self) -> float:
        block_parameters = self.shape.parameters - self.shape.root_parameters
        bytes_per_block_parameter = 1 if self.plan.quantization else self._value_bytes
        total = self.shape.root_parameters * self._value_bytes + block_parameters * bytes_per_block_parameter
        return total / self.plan.tensor_parallel

    @property
    def per_cached_token(self) -> int:
        kv_heads = math.ceil(self.shape.kv_heads / self.plan.tensor_parallel)
        return 2 * self.shape.attention_layers * kv_heads * self.shape.head_dim * self._value_bytes

    @property
    def per_state(self) -> int:
        """The recurrent states of one response."""
        return self.shape.state_bytes // self.plan.tensor_parallel

    @property
    def per_row(self) -> int:
        """What sampling needs for each response that is decoded at once."""
        return self.shape.logits * 18

    @property
    def graphs(self) -> float:
        """Held by CUDA graphs. The native engine's graphs also hold the logits of every row."""
        if not self.plan.graphs:
            return 0
        if self.plan.name == "native":
            return GIB / 2 + self.plan.max_requests * self.shape.vocabulary * 6
        return GIB / 2

    @property
    def workspace(self) -> float:
        shape = self.shape
        widest = max(4 * shape.intermediate, 6 * shape.delta.channels) + 3 * shape.experts.per_token * shape.hidden
        prefill = self.plan.prefill_tokens * (8 * shape.hidden + widest) * self._value_bytes
        sampling = self.plan.max_requests * (self.per_row + 3 * 4 * shape.delta.state)
        # A block is whole twice, as gathered and under its stored names. vLLM loads its experts into a copy of its own.
        block_sync = 2 * shape.block_parameters + shape.experts.layer_parameters / self.plan.tensor_parallel
        weight_sync = max(block_sync, 2 * shape.logits * shape.hidden) * self._value_bytes
        return max(prefill + sampling, weight_sync)

    @property
    def idle(self) -> float:
        """On the device while another role works. vLLM and SGLang keep their graphs even while asleep."""
        if not self.plan.sleep:
            return self.weights + self.plan.cache_bytes + self.graphs
        return self.graphs if self.plan.name in ("vllm", "sglang") else 0

    @property
    def generating(self) -> float:
        return self.weights + self.plan.cache_bytes + self.graphs + self.workspace

    @property
    def _value_bytes(self) -> int:
        return BYTES[self.plan.dtype]
