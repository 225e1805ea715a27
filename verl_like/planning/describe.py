"""The plan, in words."""

from collections.abc import Iterator

from verl_like.planning.plan import GIB, EnginePlan, Hardware, Limits, ModelPlan, Plan

OUT_OF_MEMORY_ADVICE = (
    "Have the planner leave more room with a lower trainer.device_memory_gb; or lower the phase's own limit: "
    "ppo_max_token_len_per_gpu for an update, log_prob_max_token_len_per_gpu for log-probs, "
    "rollout.gpu_memory_utilization or rollout.max_num_seqs for generation; or set rollout.free_cache_engine=true."
)


def describe(plan: Plan) -> Iterator[str]:
    yield f"Placement: {_placement(plan)}."
    actor = plan.models["actor"]
    yield (
        f"Precision: {actor.master_dtype} master weights, {actor.dtype} compute; "
        "float32 reductions, rotary tables and log-softmax."
    )
    for role, model in plan.models.items():
        yield f"{role.capitalize()}: {', '.join(_model(model))}."
    if plan.engine:
        yield f"Rollout: {', '.join(_engine(plan.engine, has_own_pool=plan.engine_pool is not None))}."
    if plan.judge:
        yield f"Judge: {', '.join(_engine(plan.judge, has_own_pool=plan.judge_pool is not None))}."
    peaks = ", ".join(f"{phase} {peak / GIB:.1f}" for phase, peak in plan.peaks.items())
    host = f"{plan.host_bytes / GIB:.1f} of {plan.hardware.host_bytes / GIB:.0f}"
    yield f"Estimated peak GiB per device: {peaks}; host per node {host}."
    yield from plan.notes


def _placement(plan: Plan) -> str:
    if plan.engine is None or plan.engine_pool is None:
        return f"{_pool(plan.hardware)}, every role on every device"
    engines = plan.engine_ranks // plan.engine.tensor_parallel
    return f"{_pool(plan.hardware)} to train, and {_pool(plan.engine_pool)} to generate, as {engines} engine(s)"


def _pool(hardware: Hardware) -> str:
    memory = f"{hardware.device_bytes / GIB:.1f} GiB each"
    return f"{hardware.nodes} node(s) x {hardware.ranks_per_node} {hardware.name} ({memory})"


def _model(plan: ModelPlan) -> Iterator[str]:
    yield f"sharded over {plan.shard_size}"
    if plan.expert_parallel > 1:
        yield f"expert parallelism {plan.expert_parallel}"
    if plan.sequence_parallel > 1:
        yield f"Ulysses {plan.sequence_parallel}"
    if plan.trained:
        yield f"micro-batches of {_limits(plan, plan.training)}"
        yield f"{plan.recomputed_layers} layers recomputed"
        yield f"gradients reduced once per {'mini' if plan.keep_gathered else 'micro'}-batch"
    yield f"forward passes of {_limits(plan, plan.inference)}"
    if plan.offload_weights:
        yield "weights offloaded between phases"
    if plan.offload_optimizer:
        yield "optimizer offloaded between phases"
    if plan.compute_from_host:
        yield "state kept on the host"
    if plan.offload_activations:
        yield "activations offloaded"
    if plan.compile:
        yield "compiled"


def _engine(plan: EnginePlan, has_own_pool: bool) -> Iterator[str]:
    yield f"{plan.name} in {plan.quantization or plan.dtype}"
    yield f"tensor parallelism {plan.tensor_parallel}"
    yield f"up to {plan.max_requests} responses at once"
    yield f"a cache of {plan.cache_tokens} tokens ({plan.cache_bytes / GIB:.1f} GiB)"
    yield f"room for {plan.responses_in_flight} responses of half the length limit"
    if has_own_pool:
        yield "on devices of its own"
    elif plan.sleep:
        yield "asleep during training"
    else:
        yield "resident during training"


def _limits(plan: ModelPlan, limits: Limits) -> str:
    if plan.stock_attention:
        return "one sequence"
    if limits.samples:
        return f"{limits.tokens} tokens per device or {limits.samples} responses"
    return f"{limits.tokens} tokens per device"
