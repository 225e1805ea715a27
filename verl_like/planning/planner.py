"""Choose the cheapest way to fit: try every combination of the open choices, and size the rest to what is left."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace

from verl_like.config import Config
from verl_like.errors import InputError
from verl_like.planning.memory import EngineMemory, ModelMemory
from verl_like.planning.plan import GIB, EnginePlan, Hardware, ModelPlan, ModelShape, Plan
from verl_like.planning.requests import A, ModelRequest, Requests

# Below this many tokens per micro-batch, launching kernels costs more than recomputing layers.
EFFICIENT_TOKENS = {"cuda": 8192, "cpu": 1024}
HOST_BYTES_PER_RANK = {"cuda": 6 * GIB, "cpu": 0}
HELP = (
    "Use more devices; shorten data.max_prompt_length or data.max_response_length; raise "
    f"{A}.actor.ulysses_sequence_parallel_size or {A}.rollout.tensor_model_parallel_size; set "
    f"{A}.actor.fsdp_config.offload_policy=true; or unset the memory keys, so that the planner may choose."
)


@dataclass(frozen=True)
class Choices:
    sleep: bool = False
    reshard: bool = False
    offload_reference: bool = False
    offload_optimizer: bool = False
    offload_weights: bool = False


@dataclass(frozen=True)
class Candidate:
    models: dict[str, ModelMemory]
    engine: EnginePlan | None
    peaks: dict[str, float]
    host: float
    cost: float  # a rough share of the step that it wastes; only the order matters


def make_plan(
    config: Config, hardware: Hardware, shapes: dict[str, ModelShape], longest: int, generates: bool = True
) -> Plan:
    """`longest` is the most tokens that a prompt and its response can have."""
    requests = Requests(config, hardware)
    engine = requests.engine(shapes["actor"], longest) if generates else None
    planner = Planner(config, hardware, requests.models(shapes), engine, longest)
    best = planner.best()
    states = sum((m.weights + m.optimizer) * m.plan.shard_size for m in best.models.values() if m.trained)
    staged = best.host + states / hardware.nodes
    background = staged <= hardware.host_bytes
    return Plan(
        hardware=hardware,
        models={role: memory.plan for role, memory in best.models.items()},
        engine=best.engine,
        peaks={phase: int(peak) for phase, peak in best.peaks.items()},
        host_bytes=int(staged if background and config.trainer.save_freq > 0 else best.host),
        background_saves=background,
        notes=[*requests.notes, *planner.costly_settings(best)],
    )


class Planner:
    def __init__(
        self,
        config: Config,
        hardware: Hardware,
        models: dict[str, ModelRequest],
        engine: EnginePlan | None,
        longest: int,
    ) -> None:
        self.config, self.hardware, self.models, self.engine, self.longest = config, hardware, models, engine, longest
        # The rest goes to the CUDA context, communication buffers and fragmentation.
        self.usable = 0.96 * hardware.device_bytes - (hardware.device == "cuda") * (1.5 + (hardware.ranks > 1)) * GIB

    def best(self) -> Candidate:
        choices = [Choices(*picks) for picks in itertools.product((False, True), repeat=len(fields(Choices)))]
        if self.hardware.device == "cpu":  # there is no other memory to move to
            choices = [Choices(reshard=False), Choices(reshard=True)]
        candidates = [self._candidate(each) for each in choices]
        fitting = [candidate for candidate in candidates if max(candidate.peaks.values()) <= self.usable]
        if not fitting:
            closest = min(candidates, key=lambda candidate: max(candidate.peaks.values()))
            phase = max(closest.peaks, key=closest.peaks.__getitem__)
            raise InputError(
                f"The run does not fit: {phase} needs {closest.peaks[phase] / GIB:.1f} GiB per device, and "
                f"{self.usable / GIB:.1f} of {self.hardware.device_bytes / GIB:.1f} GiB can be used. {HELP}"
            )
        best = min(fitting, key=lambda candidate: (candidate.host > self.hardware.host_bytes, candidate.cost))
        if best.host > self.hardware.host_bytes:
            raise InputError(
                f"The run does not fit: offloading needs {best.host / GIB:.0f} GiB of host memory per node, and there "
                f"are {self.hardware.host_bytes / GIB:.0f}. Use more nodes, or unset the offload keys."
            )
        return best

    def costly_settings(self, chosen: Candidate) -> Iterator[str]:
        """One line for each setting that makes the run much slower than it need be."""
        if self.hardware.device == "cpu":
            return
        opened = {
            role: replace(
                request,
                ceiling=replace(request.ceiling, offload_activations=False, compute_from_host=False),
                recompute=None,
                offload_weights=None,
                offload_optimizer=None,
            )
            for role, request in self.models.items()
        }
        try:
            free = Planner(self.config, self.hardware, opened, self.engine, self.longest).best()
        except InputError:
            return
        for role, memory in chosen.models.items():
            plan, needed = memory.plan, free.models[role].plan
            if plan.recomputed_layers > needed.recomputed_layers + memory.shape.layers // 3:
                yield (
                    f"Slow: the {role} recomputes every layer as set (enable_gradient_checkpointing), which adds up to "
                    f"a third to its update; {needed.recomputed_layers} would fit."
                )
            if plan.compute_from_host or (memory.trained and memory.idle < free.models[role].idle):
                yield f"Slow: the {role} is copied to and from the host as set (*_offload), though it fits the device."
            if plan.training.samples and plan.training.samples * self.longest < EFFICIENT_TOKENS["cuda"] * 2:
                yield f"Slow: the {role}'s micro-batches are small as set (ppo_micro_batch_size*); unset it."
            if memory.trained and self.models[role].ceiling.training.tokens < EFFICIENT_TOKENS["cuda"] / 2:
                yield f"Slow: the {role}'s micro-batches are small as set (ppo_max_token_len_per_gpu); unset it."
        if self.engine and self.config.rollout.enforce_eager:
            yield f"Slow: {A}.rollout.enforce_eager=true decodes without CUDA graphs."
        if self.config.actor.use_torch_compile is False:
            yield f"Slow: {A}.actor.use_torch_compile=false leaves the blocks and heads uncompiled."

    def _candidate(self, choices: Choices) -> Candidate:
        models = {role: self._arranged(request, choices) for role, request in self.models.items()}
        idle = sum(memory.idle for memory in models.values())
        peaks: dict[str, float] = {}
        cost, engine = 0.0, None
        if self.engine:
            engine = self._sized_engine(self.engine, choices, models, idle)
            peaks["generation"] = idle + engine.generating
            actor = models["actor"]
            if actor.plan.offload_weights and not actor.plan.compute_from_host:  # they come back for the sync
                cache = engine.plan.cache_bytes * engine.plan.sleep
                peaks["weight sync"] = peaks["generation"] - cache + actor.weights
            # Responses seldom all reach the limit, so half of the worst case is plenty.
            shortfall = max(0.0, 1 - 2 * engine.plan.cache_tokens / self.engine.cache_tokens)
            cost += 0.03 * engine.plan.sleep + 0.5 * shortfall
            idle += engine.idle
        for role, memory in models.items():
            others = idle - memory.idle
            sized = models[role] = self._sized_model(memory, self.models[role].recompute, self.usable - others)
            plan = sized.plan
            peaks[f"the {role}'s forward pass"] = others + sized.inference(
                max(plan.inference.tokens, self._least(plan))
            )
            cost += 0.02 * plan.offload_weights + 0.05 * plan.offload_optimizer
            if sized.trained:
                peaks[f"the {role}'s update"] = others + sized.training(max(plan.training.tokens, self._least(plan)))
                cost += 0.25 * plan.recomputed_layers / sized.shape.layers + 0.04 * (not plan.keep_gathered)
                cost += 0.04 * EFFICIENT_TOKENS[self.hardware.device] / plan.training.tokens
        per_rank = HOST_BYTES_PER_RANK[self.hardware.device] + sum(memory.host for memory in models.values())
        return Candidate(models, engine.plan if engine else None, peaks, per_rank * self.hardware.ranks_per_node, cost)

    def _arranged(self, request: ModelRequest, choices: Choices) -> ModelMemory:
        offload = choices.offload_weights if request.ceiling.trained else choices.offload_reference
        plan = replace(
            request.ceiling,
            keep_gathered=_chosen(request.keep_gathered, not choices.reshard),
            offload_weights=_chosen(request.offload_weights, offload),
            offload_optimizer=_chosen(request.offload_optimizer, choices.offload_optimizer),
        )
        memory = ModelMemory(request.shape, plan, self.hardware.device)
        return _with(memory, key_cost=memory.key_cost)

    def _sized_engine(
        self, wanted: EnginePlan, choices: Choices, models: dict[str, ModelMemory], idle: float
    ) -> EngineMemory:
        rollout, device = self.config.rollout, self.hardware.device
        plan = replace(wanted, sleep=_chosen(rollout.free_cache_engine, choices.sleep))
        empty = EngineMemory(models["actor"].shape, plan, device)
        room = self.usable - idle - empty.generating
        if not plan.sleep:  # the cache shares the device with training, which gets an efficient micro-batch first
            training = max(
                (m.training if m.trained else m.inference)(max(self._efficient(m.plan), self._least(m.plan))) - m.idle
                for m in models.values()
            )
            room = min(room, max(self.usable - idle - empty.idle - training, room / 4))
        if rollout.gpu_memory_utilization and device == "cuda":
            room = min(room, rollout.gpu_memory_utilization * self.hardware.device_bytes - empty.weights)
        tokens = max(min(wanted.cache_tokens, int(room / empty.per_cached_token)), wanted.max_length + 512)
        return replace(empty, plan=replace(plan, cache_tokens=tokens, cache_bytes=tokens * empty.per_cached_token))

    def _sized_model(self, memory: ModelMemory, recompute: bool | None, room: float) -> ModelMemory:
        plan, layers = memory.plan, memory.shape.layers
        inference = replace(plan.inference, tokens=_most(memory.inference, room, plan.inference.tokens))
        if not memory.trained:
            return _with(memory, inference=inference)
        target = max(self._efficient(plan), self._least(plan))
        counts = range(layers + 1) if recompute is None else [layers * recompute]
        for count in counts:
            memory = _with(memory, recomputed_layers=count)
            if memory.training(target) <= room:
                break
        keeping = _with(memory, keep_logits=True)  # it saves one of the head's four matrix products
        roomy = max(min(2 * self._efficient(plan), plan.training.tokens), self._least(plan))
        if self.hardware.device == "cuda" and not memory.plan.recomputed_layers and keeping.training(roomy) <= room:
            memory = keeping
        training = replace(plan.training, tokens=_most(memory.training, room, plan.training.tokens))
        return _with(memory, training=training, inference=inference)

    def _efficient(self, plan: ModelPlan) -> int:
        return min(EFFICIENT_TOKENS[self.hardware.device], plan.training.tokens)

    def _least(self, plan: ModelPlan) -> int:
        """Tokens per device of the longest sequence, which no micro-batch can be spared."""
        return math.ceil(self.longest / plan.sequence_parallel)


def _chosen(setting: bool | None, choice: bool) -> bool:
    return choice if setting is None else setting


def _with(memory: ModelMemory, **changes: object) -> ModelMemory:
    return replace(memory, plan=replace(memory.plan, **changes))  # type: ignore[arg-type]


def _most(needs: Callable[[int], float], room: float, ceiling: int) -> int:
    """The most tokens up to `ceiling` that fit, and at least 1."""
    return max(1, bisect.bisect_right(range(1, ceiling + 1), room, key=needs))
