"""From settings, model shapes and hardware to the plan of a run."""

from dataclasses import replace

from verl_like.config import Config
from verl_like.errors import InputError
from verl_like.planning.advice import costly_settings
from verl_like.planning.architecture import fitted
from verl_like.planning.engine_request import TENSOR_PARALLEL, EngineRequest, engine_request, own_pool
from verl_like.planning.memory import EngineMemory, usable_bytes
from verl_like.planning.model_requests import ModelRequests
from verl_like.planning.plan import GIB, Hardware, ModelShape, Plan
from verl_like.planning.search import Candidate, Search
from verl_like.planning.settings import ROLLOUT
from verl_like.planning.tensor_parallel import larger_tensor_parallel_sizes, with_tensor_parallel


def make_plan(
    config: Config,
    hardware: Hardware,
    shapes: dict[str, ModelShape],
    longest: int,
    generates: bool = True,
    judge: EngineRequest | None = None,
) -> Plan:
    """`hardware` is the trainer's. `longest` is the most tokens that a prompt and its response can have.

    `judge` is an engine that takes turns on the trainer's devices.
    """
    try:
        return _plan(config, hardware, shapes, longest, generates, judge)
    except InputError as error:
        refusal = error
    for size in larger_tensor_parallel_sizes(config, hardware, shapes["actor"]) if generates else ():
        try:
            plan = _plan(with_tensor_parallel(config, size), hardware, shapes, longest, generates, judge)
        except InputError as error:
            refusal = error
        else:
            plan.notes.insert(0, f"The run does not fit with {TENSOR_PARALLEL}=1; using {size}.")
            return plan
    raise refusal


def _plan(
    config: Config,
    hardware: Hardware,
    shapes: dict[str, ModelShape],
    longest: int,
    generates: bool,
    judge: EngineRequest | None,
) -> Plan:
    if generates and config.trainer.v1.is_separate:
        return _plan_two_pools(config, hardware, shapes, longest, judge)
    return _plan_one_pool(config, hardware, shapes, longest, generates, judge)


def _plan_one_pool(
    config: Config,
    hardware: Hardware,
    shapes: dict[str, ModelShape],
    longest: int,
    generates: bool,
    judge: EngineRequest | None,
) -> Plan:
    notes: list[str] = []
    engine = engine_request(config, hardware, shapes["actor"], longest, notes) if generates else None
    search = Search(
        hardware,
        usable=usable_bytes(hardware, communicates=hardware.ranks > 1),
        models=fitted(ModelRequests(config, hardware, notes).by_role(shapes), longest, notes),
        engine=engine,
        engine_sleeps=config.rollout.free_cache_engine,
        longest=longest,
        judge=judge,
    )
    best = search.best()
    notes.extend(costly_settings(config, search, best, generates))
    return _plan_of(config, hardware, best, notes)


def _plan_two_pools(
    config: Config, hardware: Hardware, shapes: dict[str, ModelShape], longest: int, judge: EngineRequest | None
) -> Plan:
    engine_pool = own_pool(config, hardware)
    if hardware.device == "cpu":  # both pools may lie on one machine, and then they share its memory
        even_share = hardware.host_bytes // (hardware.ranks_per_node + engine_pool.ranks_per_node)
        hardware = replace(hardware, device_bytes=min(hardware.device_bytes, even_share))
        engine_pool = replace(engine_pool, device_bytes=hardware.device_bytes)
    usable = usable_bytes(hardware, communicates=True)

    notes: list[str] = []
    engine = _engine_alone(engine_request(config, engine_pool, shapes["actor"], longest, notes), usable)
    if config.rollout.free_cache_engine:
        notes.append(f"No effect: {ROLLOUT}.free_cache_engine (an engine on devices of its own never sleeps).")

    models = fitted(ModelRequests(config, hardware, notes).by_role(shapes), longest, notes)
    search = Search(hardware, usable, models, engine=None, engine_sleeps=None, longest=longest, judge=judge)
    best = search.best()
    notes.extend(costly_settings(config, search, best, generates=True))
    plan = _plan_of(config, hardware, best, notes)
    peaks = {"generation": int(engine.generating)} | plan.peaks
    return replace(plan, engine=engine.plan, engine_pool=engine_pool, peaks=peaks)


def _engine_alone(request: EngineRequest, usable: float) -> EngineMemory:
    engine = request.with_cache(usable - request.empty.generating, sleep=False)
    if engine.generating > usable:
        raise InputError(
            f"The run does not fit: generation needs {engine.generating / GIB:.1f} GiB per device, and "
            f"{usable / GIB:.1f} of {request.hardware.device_bytes / GIB:.1f} GiB can be used. Raise "
            f"{TENSOR_PARALLEL}, with enough devices in {ROLLOUT}.nnodes and n_gpus_per_node; or shorten "
            "data.max_prompt_length or data.max_response_length."
        )
    return engine


def _plan_of(config: Config, hardware: Hardware, chosen: Candidate, notes: list[str]) -> Plan:
    host_bytes = chosen.host_bytes
    # A save goes on in the background if the host can hold a copy of what it writes.
    with_a_copy = host_bytes + _checkpoint_bytes(chosen) / hardware.nodes
    background_saves = with_a_copy <= hardware.host_bytes
    if background_saves and config.trainer.save_freq > 0:
        host_bytes = with_a_copy
    return Plan(
        hardware=hardware,
        models={role: memory.plan for role, memory in chosen.models.items()},
        engine=chosen.engine.plan if chosen.engine else None,
        peaks={phase: int(peak) for phase, peak in chosen.peaks.items()},
        host_bytes=int(host_bytes),
        background_saves=background_saves,
        notes=notes,
        judge=chosen.judge.plan if chosen.judge else None,
    )


def _checkpoint_bytes(chosen: Candidate) -> float:
    learners = [memory for memory in chosen.models.values() if memory.trained]
    return sum((memory.weights + memory.optimizer) * memory.plan.shard_size for memory in learners)
