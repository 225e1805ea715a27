"""The plan, in words."""

from collections.abc import Iterator

from verl_like.planning.plan import GIB, Limits, ModelPlan, Plan

OUT_OF_MEMORY_ADVICE = (
    "Have the planner leave more room with a lower trainer.device_memory_gb; or lower the phase's own limit: "
    "ppo_max_token_len_per_gpu for an update, log_prob_max_token_len_per_gpu for log-probs, "
    "rollout.gpu_memory_utilization or rollout.max_num_seqs for generation; or set rollout.free_cache_engine=true."
)


def describe(plan: Plan) -> Iterator[str]:
    hardware, actor = plan.hardware, plan.models["actor"]
    yield (
        f"Placement: {hardware.nodes} node(s) x {hardware.ranks_per_node} {hardware.name} "
        f"({hardware.device_bytes / GIB:.1f} GiB each), every role on every device."
    )
    yield (
        f"Precision: {actor.master_dtype} master weights, {actor.dtype} compute; "
        "float32 reductions, rotary tables and log-softmax."
    )
    for role, model in plan.models.items():
        yield f"{role.capitalize()}: {', '.join(_model(model))}."
    if engine := plan.engine:
        yield (
            f"Rollout: {engine.name} in {engine.quantization or engine.dtype}, "
            f"tensor parallelism {engine.tensor_parallel}, up to "
            f"{engine.max_requests} responses at once, a cache of {engine.cache_tokens} tokens "
            f"({engine.cache_bytes / GIB:.1f} GiB), {'asleep' if engine.sleep else 'resident'} during training."
        )
    peaks = ", ".join(f"{phase} {peak / GIB:.1f}" for phase, peak in plan.peaks.items())
    host = f"{plan.host_bytes / GIB:.1f} of {hardware.host_bytes / GIB:.0f}"
    yield f"Estimated peak GiB per device: {peaks}; host per node {host}."
    yield from plan.notes


def _model(plan: ModelPlan) -> Iterator[str]:
    yield f"sharded over {plan.shard_size}"
    if plan.sequence_parallel > 1:
        yield f"Ulysses {plan.sequence_parallel}"
    if plan.trained:
        yield f"micro-batches of {_limits(plan.training)}"
        yield f"{plan.recomputed_layers} layers recomputed"
        yield f"gradients reduced once per {'mini' if plan.keep_gathered else 'micro'}-batch"
    yield f"forward passes of {_limits(plan.inference)}"
    flags = {
        "weights offloaded between phases": plan.offload_weights,
        "optimizer offloaded between phases": plan.offload_optimizer,
        "state kept on the host": plan.compute_from_host,
        "activations offloaded": plan.offload_activations,
        "compiled": plan.compile,
    }
    yield from (text for text, on in flags.items() if on)


def _limits(limits: Limits) -> str:
    return f"{limits.tokens} tokens per device" + (f" or {limits.samples} responses" if limits.samples else "")
