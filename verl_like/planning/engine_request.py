"""What the settings ask of the engine, and the engine that a given amount of memory holds."""

import math
from dataclasses import dataclass, replace

from verl_like.config import Config
from verl_like.errors import InputError
from verl_like.planning.architecture import STOCK_ENGINE, as_cached, forced_engine
from verl_like.planning.memory import PAGE_TOKENS, EngineMemory
from verl_like.planning.plan import EnginePlan, Hardware, ModelShape
from verl_like.planning.settings import ROLLOUT, compute_dtype, group_size
from verl_like.planning.sglang import check_for_sglang, chooses_sglang

TENSOR_PARALLEL = f"{ROLLOUT}.tensor_model_parallel_size"
FEWEST_ROWS = 256
FEWEST_CACHED = 64  # responses for which there is a cache, if memory allows
SPARE_STATES = 2  # for padding, and for a group's prompt
MOST_ROWS = {"cuda": 2048, "cpu": 256}
PREFILL_TOKENS = {"cuda": 16384, "cpu": 2048}


@dataclass(frozen=True)
class Lengths:
    """The limits of one sequence, in tokens."""

    prompt: int
    response: int
    sharing_a_prompt: int  # responses whose prompt is cached once

    def cache_at_full_length(self, responses: int) -> int:
        prompts = math.ceil(responses / self.sharing_a_prompt)
        return prompts * self.prompt + responses * (self.response + 128)  # with room for partly filled pages

    def tokens_at_half_length(self, device: str) -> float:
        """Of one response in the cache. It has a partly filled page at either end."""
        return self.prompt / self.sharing_a_prompt + self.response / 2 + PAGE_TOKENS[device]

    def responses_within(self, room: float, engine: EngineMemory, device: str) -> int:
        """How many `room` bytes hold at half length, with their recurrent states."""
        per_response = self.tokens_at_half_length(device) * engine.per_cached_token + engine.per_state
        return max(1, int(room / per_response))


@dataclass(frozen=True)
class EngineRequest:
    empty: EngineMemory  # the engine without its cache
    hardware: Hardware  # of the ranks that generate
    lengths: Lengths
    most_cache_tokens: int  # more would never be used
    memory_share: float | None  # of a GPU, for weights and cache
    ample_cache_tokens: int  # more are not worth slowing the training for

    def with_cache(self, room: float, sleep: bool) -> EngineMemory:
        """The engine with the largest useful cache within `room` bytes. It always holds the longest sequence."""
        plan = self.empty.plan
        device = self.hardware.device
        if self.memory_share and device == "cuda":
            room = min(room, self.memory_share * self.hardware.device_bytes - self.empty.weights)
        rows = plan.max_requests
        if self.empty.per_state:  # each row holds its states whether it is in use or not
            rows = min(rows, self.lengths.responses_within(room, self.empty, device))
        state_bytes = (rows + SPARE_STATES) * self.empty.per_state
        tokens = min(self.most_cache_tokens, int((room - state_bytes) / max(self.empty.per_cached_token, 1)))
        tokens = max(tokens, plan.max_length + 512)
        cached_responses = max(1, int(tokens / self.lengths.tokens_at_half_length(device)))
        return self.empty.with_plan(
            sleep=sleep,
            max_requests=rows,
            cache_tokens=tokens,
            cache_bytes=tokens * self.empty.per_cached_token + state_bytes,
            responses_in_flight=min(rows, cached_responses),
        )


def own_pool(config: Config, trainer: Hardware) -> Hardware:
    """The ranks that only generate. Their devices are of the trainer's kind."""
    ranks_per_node = config.rollout.n_gpus_per_node or trainer.ranks_per_node
    return replace(trainer, nodes=config.rollout.nnodes, ranks_per_node=ranks_per_node)


def engine_request(
    config: Config, hardware: Hardware, shape: ModelShape, longest: int, notes: list[str]
) -> EngineRequest:
    """Reads the settings for the ranks that generate, and adds a note for each one that it adjusts."""
    rollout = config.rollout
    tensor_parallel = group_size(TENSOR_PARALLEL, rollout.tensor_model_parallel_size, hardware.ranks, notes)
    name = "sglang" if chooses_sglang(rollout, notes) else forced_engine(config, hardware, shape, notes)
    name = name or _engine_name(config, hardware, shape, tensor_parallel, notes)
    dtype = rollout.dtype or compute_dtype(config, hardware)
    if name == "vllm" and shape.delta.layers and dtype != "bfloat16" and not shape.traits.why_not_native:
        notes.append(f"Engine: native in place of vLLM, whose delta layers need {ROLLOUT}.dtype=bfloat16.")
        name = "native"
    if name in ("native", STOCK_ENGINE) and tensor_parallel > 1:
        notes.append(f"No effect: {TENSOR_PARALLEL} (the {name} engine keeps one whole copy per device).")
        tensor_parallel = 1
    can_capture = hardware.device == "cuda" and (name in ("vllm", "sglang") or shape.is_traceable)
    plan = EnginePlan(
        name=name,
        dtype=dtype,
        tensor_parallel=tensor_parallel,
        max_length=min(rollout.max_model_len or longest, longest),
        cache_tokens=0,
        prefill_tokens=rollout.max_num_batched_tokens or PREFILL_TOKENS[hardware.device],
        quantization=rollout.quantization,
        graphs=can_capture and name != STOCK_ENGINE and not rollout.enforce_eager,
        stock_attention=shape.traits.stock_attention,
    )
    _check(config, hardware, shape, plan)
    if name == "vllm" and shape.delta.layers and rollout.enable_prefix_caching:
        notes.append(f"No effect: {ROLLOUT}.enable_prefix_caching (vLLM's is experimental for recurrent states).")
    empty = EngineMemory(as_cached(shape, name, hardware), plan)

    prompt = max(1, longest - config.data.max_response_length)
    # A later turn of an episode no longer shares its prompt.
    lengths = Lengths(prompt, plan.max_length - prompt, sharing_a_prompt=1 if rollout.runs_agents else rollout.n)
    responses = _responses_per_engine(config, hardware, empty, lengths)
    fewest_rows = FEWEST_CACHED if empty.per_state else FEWEST_ROWS
    rows = rollout.max_num_seqs or min(max(responses, fewest_rows), MOST_ROWS[hardware.device])
    running = min(rows, max(responses, FEWEST_CACHED))
    of_one_step = min(running, max(_responses_of_one_step(config, hardware, plan), FEWEST_CACHED))
    most_cache_tokens = lengths.cache_at_full_length(running)
    if not config.trainer.v1.is_separate:  # the responses of several steps are of all ages, and training needs room
        of_all_ages = math.ceil(running * lengths.tokens_at_half_length(hardware.device))
        most_cache_tokens = max(lengths.cache_at_full_length(of_one_step), of_all_ages)
    ample_cache_tokens = lengths.cache_at_full_length(of_one_step) // 2  # responses seldom all reach the limit
    empty = empty.with_plan(max_requests=rows)
    share = rollout.gpu_memory_utilization
    return EngineRequest(empty, hardware, lengths, most_cache_tokens, share, ample_cache_tokens)


def _responses_of_one_step(config: Config, hardware: Hardware, plan: EnginePlan) -> int:
    engines = hardware.ranks // plan.tensor_parallel
    return math.ceil(config.prompts_per_round / engines) * config.rollout.n


def _responses_per_engine(config: Config, hardware: Hardware, engine: EngineMemory, lengths: Lengths) -> int:
    """The most that an engine may be given at once."""
    of_one_step = _responses_of_one_step(config, hardware, engine.plan)
    mode = config.trainer.v1
    if not mode.is_async:
        return of_one_step

    # The responses of several steps run side by side, as far as memory could hold their caches and their rows.
    free = hardware.device_bytes - engine.weights
    limits = [
        lengths.responses_within(free, engine, hardware.device),
        int(free / 4 / engine.per_row),
    ]
    if mode.sampler.max_off_policy_threshold is not None:
        limits.append(mode.sampler.max_off_policy_threshold * of_one_step)
    if mode.warmup_batches is not None:
        limits.append(math.ceil((1 + mode.warmup_batches) * of_one_step))
    return min(limits)


def _check(config: Config, hardware: Hardware, shape: ModelShape, plan: EnginePlan) -> None:
    temperature = max(config.rollout.temperature, config.rollout.val_kwargs.temperature or 0)
    if plan.name == "vllm" and temperature > 2:
        raise InputError(f"vLLM takes no {ROLLOUT}.temperature above 2. Lower it, or use the native engine.")
    if plan.name == "sglang":
        check_for_sglang(config.rollout, hardware, shape, plan)
    size = plan.tensor_parallel
    splits_or_copies_kv_heads = shape.kv_heads % size == 0 or size % shape.kv_heads == 0
    if shape.heads % size or not splits_or_copies_kv_heads:
        raise InputError(
            f"{TENSOR_PARALLEL}={size} cannot split {shape.heads} heads and {shape.kv_heads} key-value heads."
        )
    if shape.delta.heads % size:
        raise InputError(f"{TENSOR_PARALLEL}={size} cannot split {shape.delta.heads} heads of the delta rule.")
    if plan.quantization and (plan.name != "vllm" or hardware.device != "cuda"):
        raise InputError(f"{ROLLOUT}.quantization={plan.quantization} needs vLLM on a GPU.")


def _engine_name(config: Config, hardware: Hardware, shape: ModelShape, tensor_parallel: int, notes: list[str]) -> str:
    wanted = config.rollout.name
    if wanted in ("native", "hf"):
        return "native"
    if wanted == "vllm":
        if not hardware.has_vllm:
            raise InputError(
                f"{ROLLOUT}.name=vllm, but vLLM is not installed for {hardware.device}. "
                f"Install the `vllm` extra, or set {ROLLOUT}.name=native."
            )
        return "vllm"
    name, reason = _default_engine(config, hardware, shape, tensor_parallel)
    notes.append(f"Engine: {name}, because {reason}.")
    return name


def _default_engine(config: Config, hardware: Hardware, shape: ModelShape, tensor_parallel: int) -> tuple[str, str]:
    """Its name, and the reason for it."""
    if not hardware.has_vllm:
        return "native", "vLLM is not installed"
    if config.rollout.quantization:
        return "vllm", "8-bit rollout needs it"
    if tensor_parallel > 1:
        return "vllm", "tensor parallelism needs it"
    if hardware.device == "cpu":
        return "native", "it starts faster on a CPU"
    if config.rollout.runs_agents:
        return "vllm", "it keeps an episode's cache from turn to turn"
    if not shape.is_traceable:
        return "vllm", "the native engine would run this model's experts without CUDA graphs"
    if shape.parameters > 8e9:
        return "vllm", "the native engine was measured only on models below 8B"
    return "native", "it was measured to be faster on dense models of this size"
