"""The cheapest way to fit the trainer's devices: try every combination of the open choices, and size the rest."""

import bisect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from verl_like.errors import InputError
from verl_like.planning.engine_request import TENSOR_PARALLEL, EngineRequest
from verl_like.planning.memory import EngineMemory, ModelMemory
from verl_like.planning.model_requests import ModelRequest
from verl_like.planning.plan import GIB, Hardware, ModelPlan
from verl_like.planning.settings import ROLES, setting_or

# Below this many tokens per micro-batch, launching kernels costs more than recomputing layers.
EFFICIENT_TOKENS = {"cuda": 8192, "cpu": 1024}
HOST_BYTES_PER_RANK = {"cuda": 6 * GIB, "cpu": 0}
FLOPS_PER_SENT_BYTE = 1500  # what a GPU computes while it sends one byte to another


@dataclass(frozen=True)
class Choices:
    sleep: bool = False
    reshard: bool = False
    offload_reference: bool = False
    offload_optimizer: bool = False
    offload_weights: bool = False
    divide_experts: bool = False


@dataclass(frozen=True)
class Candidate:
    models: dict[str, ModelMemory]
    engine: EngineMemory | None
    peaks: dict[str, float]  # bytes per device, by phase
    host_bytes: float  # per node
    cost: float  # a rough share of the step that it wastes; only the order matters
    judge: EngineMemory | None = None

    @property
    def highest_peak(self) -> float:
        return max(self.peaks.values())


@dataclass(frozen=True)
class Search:
    hardware: Hardware
    usable: float  # bytes per device
    models: dict[str, ModelRequest]
    engine: EngineRequest | None  # None: nothing generates on these devices
    engine_sleeps: bool | None  # None: open
    longest: int  # tokens of a prompt and its response
    judge: EngineRequest | None = None  # one that takes turns on these devices

    def best(self) -> Candidate:
        candidates = [self._candidate(choices) for choices in self._all_choices()]
        fit_the_device = [candidate for candidate in candidates if candidate.highest_peak <= self.usable]
        if not fit_the_device:
            raise self._too_large_for_the_device(min(candidates, key=lambda candidate: candidate.highest_peak))
        fit_the_host = [candidate for candidate in fit_the_device if candidate.host_bytes <= self.hardware.host_bytes]
        if not fit_the_host:
            raise self._too_large_for_the_host(min(fit_the_device, key=lambda candidate: candidate.cost))
        return min(fit_the_host, key=lambda candidate: candidate.cost)

    def _all_choices(self) -> list[Choices]:
        if self.hardware.device == "cpu":  # there is no other memory to move to
            return [Choices(reshard=False), Choices(reshard=True)]
        combinations = itertools.product((False, True), repeat=len(fields(Choices)))
        return [Choices(*combination) for combination in combinations]

    def _too_large_for_the_device(self, closest: Candidate) -> InputError:
        phase = max(closest.peaks, key=lambda phase: closest.peaks[phase])
        parallel_keys = f"{ROLES}.actor.ulysses_sequence_parallel_size"
        if self.engine:
            parallel_keys += f" or {TENSOR_PARALLEL}"
        return InputError(
            f"The run does not fit: {phase} needs {closest.highest_peak / GIB:.1f} GiB per device, and "
            f"{self.usable / GIB:.1f} of {self.hardware.device_bytes / GIB:.1f} GiB can be used. "
            f"Use more devices; shorten data.max_prompt_length or data.max_response_length; raise {parallel_keys}; set "
            f"{ROLES}.actor.fsdp_config.offload_policy=true; or unset the memory keys, so that the planner may choose."
        )

    def _too_large_for_the_host(self, cheapest: Candidate) -> InputError:
        return InputError(
            f"The run does not fit: offloading needs {cheapest.host_bytes / GIB:.0f} GiB of host memory per node, and "
            f"there are {self.hardware.host_bytes / GIB:.0f}. Use more nodes, or unset the offload keys."
        )

    def _candidate(self, choices: Choices) -> Candidate:
        models = {role: self._with_choices(request, choices) for role, request in self.models.items()}
        idle = sum(memory.idle for memory in models.values())
        peaks: dict[str, float] = {}
        cost = 0.0

        engine = None
        if self.engine:
            engine = self._sized_engine(self.engine, setting_or(self.engine_sleeps, choices.sleep), models)
            peaks |= _engine_peaks(engine, models["actor"], idle)
            cost += _engine_cost(engine, self.engine)
            idle += engine.idle

        judge = None
        if self.judge:
            room = self.usable - idle - self.judge.empty.generating
            sleeps = self.hardware.device == "cuda"
            judge = self.judge.with_cache(room if sleeps else room / 4, sleeps)
            peaks["judging"] = idle + judge.generating
            cost += _engine_cost(judge, self.judge)
            idle += judge.idle

        sized_models = {}
        for role, memory in models.items():
            others = idle - memory.idle
            sized = self._sized_model(memory, self.models[role].recompute, room=self.usable - others)
            sized_models[role] = sized
            for phase, peak in self._model_peaks(sized).items():
                peaks[f"the {role}'s {phase}"] = others + peak
            cost += self._model_cost(sized)

        offloaded = sum(memory.host for memory in sized_models.values())
        host_bytes = (HOST_BYTES_PER_RANK[self.hardware.device] + offloaded) * self.hardware.ranks_per_node
        return Candidate(sized_models, engine, peaks, host_bytes, cost, judge)

    def _with_choices(self, request: ModelRequest, choices: Choices) -> ModelMemory:
        offload_weights = choices.offload_weights if request.ceiling.trained else choices.offload_reference
        memory = ModelMemory(request.shape, request.ceiling, self.hardware.device)
        return memory.with_plan(
            expert_parallel=request.expert_parallel or self._expert_parallel(request, choices),
            keep_gathered=setting_or(request.keep_gathered, not choices.reshard),
            offload_weights=setting_or(request.offload_weights, offload_weights),
            offload_optimizer=setting_or(request.offload_optimizer, choices.offload_optimizer),
            key_cost=memory.key_cost,
        )

    def _expert_parallel(self, request: ModelRequest, choices: Choices) -> int:
        """Within one node, because the layer waits for its tokens."""
        if not choices.divide_experts:
            return 1
        return math.gcd(request.shape.experts.count, request.ceiling.shard_size, self.hardware.ranks_per_node)

    def _sized_engine(self, request: EngineRequest, sleep: bool, models: dict[str, ModelMemory]) -> EngineMemory:
        free = self.usable - sum(memory.idle for memory in models.values())
        room = free - request.empty.generating
        if not sleep:
            # The cache shares the device with training, which gets an efficient micro-batch first.
            training = max(self._working_memory(memory) for memory in models.values())
            left_by_training = free - request.empty.idle - training
            room = min(room, max(left_by_training, room / 4))
        return request.with_cache(room, sleep)

    def _working_memory(self, memory: ModelMemory) -> float:
        """What an efficient micro-batch needs, beyond what the model holds while idle."""
        tokens = self._tokens_to_aim_for(memory.plan)
        peak = memory.training(tokens) if memory.trained else memory.inference(tokens)
        return peak - memory.idle

    def _sized_model(self, memory: ModelMemory, recompute: bool | None, room: float) -> ModelMemory:
        ceiling = memory.plan
        inference_tokens = _most_tokens(memory.inference, room, ceiling.inference.tokens)
        memory = memory.with_plan(inference=replace(ceiling.inference, tokens=inference_tokens))
        if not memory.trained:
            return memory
        memory = memory.with_plan(recomputed_layers=self._layers_to_recompute(memory, recompute, room))
        memory = memory.with_plan(keep_logits=self._can_keep_logits(memory, room))
        training_tokens = _most_tokens(memory.training, room, ceiling.training.tokens)
        return memory.with_plan(training=replace(ceiling.training, tokens=training_tokens))

    def _layers_to_recompute(self, memory: ModelMemory, recompute: bool | None, room: float) -> int:
        layers = memory.shape.layers
        if recompute is not None:
            return layers if recompute else 0
        tokens = self._tokens_to_aim_for(memory.plan)
        for count in range(layers):
            if memory.with_plan(recomputed_layers=count).training(tokens) <= room:
                return count
        return layers

    def _can_keep_logits(self, memory: ModelMemory, room: float) -> bool:
        """That saves one of the head's four matrix products. It is worth only memory that is to spare."""
        if self.hardware.device != "cuda" or memory.plan.recomputed_layers:
            return False
        tokens = self._tokens_to_aim_for(memory.plan, generosity=2)
        return memory.with_plan(keep_logits=True).training(tokens) <= room

    def _model_peaks(self, memory: ModelMemory) -> dict[str, float]:
        plan = memory.plan
        one_sequence = self._tokens_of_one_sequence(plan)
        peaks = {"forward pass": memory.inference(max(plan.inference.tokens, one_sequence))}
        if memory.trained:
            peaks["update"] = memory.training(max(plan.training.tokens, one_sequence))
        return peaks

    def _model_cost(self, memory: ModelMemory) -> float:
        plan = memory.plan
        cost = 0.0
        if plan.offload_weights:
            cost += 0.02
        if plan.offload_optimizer:
            cost += 0.05
        if memory.trained:
            cost += 0.25 * plan.recomputed_layers / memory.shape.layers
            cost += 0.04 * EFFICIENT_TOKENS[self.hardware.device] / plan.training.tokens
            if not plan.keep_gathered:
                cost += 0.04
            if self.hardware.device == "cuda":
                cost += _cost_of_moving_experts(memory)
        return cost

    def _tokens_to_aim_for(self, plan: ModelPlan, generosity: int = 1) -> int:
        efficient = min(generosity * EFFICIENT_TOKENS[self.hardware.device], plan.training.tokens)
        return max(efficient, self._tokens_of_one_sequence(plan))

    def _tokens_of_one_sequence(self, plan: ModelPlan) -> int:
        """Per device, of the longest sequence. Every micro-batch must be able to hold that."""
        return math.ceil(self.longest / plan.sequence_parallel)


def _engine_peaks(engine: EngineMemory, actor: ModelMemory, idle: float) -> dict[str, float]:
    peaks = {"generation": idle + engine.generating}
    if actor.plan.offload_weights and not actor.plan.compute_from_host:
        # The actor's weights come back for the sync. A sleeping engine gets its cache only afterwards.
        absent_cache = engine.plan.cache_bytes if engine.plan.sleep else 0
        peaks["weight sync"] = peaks["generation"] - absent_cache + actor.weights
    return peaks


def _cost_of_moving_experts(memory: ModelMemory) -> float:
    """Either the experts travel to the tokens, or the tokens to the experts. Both are counted in bytes per token."""
    plan = memory.plan
    shape = memory.shape
    sent = 0.0
    if plan.shard_size > plan.expert_parallel and not plan.keep_gathered:
        # Two gathers in 16 bits, and one reduction in 32. About half of that hides behind the computation.
        sent += 0.5 * 8 * shape.experts.parameters / plan.expert_parallel / plan.training.tokens
    if plan.expert_parallel > 1:
        exchanges = 4 * shape.experts.layers + 2 * plan.recomputed_layers
        sent += exchanges * 2 * shape.experts.per_token * shape.hidden
    return sent * FLOPS_PER_SENT_BYTE / (6 * shape.active_parameters)


def _engine_cost(engine: EngineMemory, request: EngineRequest) -> float:
    shortfall = max(0.0, 1 - engine.plan.cache_tokens / request.ample_cache_tokens)
    cost = 0.5 * shortfall
    if engine.plan.sleep:
        cost += 0.03
    return cost


def _most_tokens(bytes_for: Callable[[int], float], room: float, ceiling: int) -> int:
    """The most tokens up to `ceiling` that fit, and at least 1."""
    return max(1, bisect.bisect_right(range(1, ceiling + 1), room, key=bytes_for))
