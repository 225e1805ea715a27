"""The keys of verl's Megatron back end. Its layout maps onto FSDP2; what changes results is obeyed or refused."""

from typing import Any, NamedTuple

from verl_like.config.keys import OFF, Rule, expand

ROLES = "{A.actor,A.ref,critic,reward.reward_model}"
MEGATRON = f"{ROLES}.megatron"
TRANSFORMER = f"{MEGATRON}.override_transformer_config"
OPTIM = "{A.actor,critic}.{optim,optim.override_optimizer_config}"
FIT_LAYOUT = "actor_rollout_ref.fit_layout"
SELECTORS = expand(
    "{model_engine,{A.actor,A.ref,critic,reward_model,reward.reward_model}.{strategy,model_engine,megatron.strategy}}"
)
# Where each role keeps its settings for FSDP2.
SHARDING = {
    "A.actor": "A.actor.fsdp_config",
    "A.ref": "A.ref.fsdp_config",
    "critic": "critic.fsdp",
    "reward.reward_model": "reward.reward_model.fsdp_config",
}


class Size(NamedTuple):
    """One of Megatron's parallel sizes, and what takes its place."""

    name: str
    becomes: str


SIZES = {
    "tensor_model_parallel_size": Size("tensor", "FSDP2"),
    "pipeline_model_parallel_size": Size("pipeline", "FSDP2"),
    "virtual_pipeline_model_parallel_size": Size("virtual pipeline", "FSDP2"),
    "expert_tensor_parallel_size": Size("expert tensor", "FSDP2"),
    "context_parallel_size": Size("context", "Ulysses"),
    "expert_model_parallel_size": Size("expert", "expert parallelism"),
}


def _spellings() -> dict[str, str]:
    spellings = {
        "A.actor.{megatron,veomni}.router_replay": "A.actor.router_replay",
        "A.actor.megatron.override_transformer_config.moe_router_dtype": "A.model.router_dtype",
        "critic.megatron.override_transformer_config.moe_router_dtype": "critic.model.router_dtype",
        "A.actor.optim.lr_decay_style": "A.actor.optim.lr_scheduler_type",
        "critic.optim.lr_decay_style": "critic.optim.lr_scheduler_type",
    }
    for role, sharding in SHARDING.items():
        spellings[f"{role}.megatron.context_parallel_size"] = f"{role}.ulysses_sequence_parallel_size"
        spellings[f"{role}.megatron.expert_model_parallel_size"] = f"{sharding}.expert_parallel_size"
        spellings[f"{role}.megatron.param_offload"] = f"{sharding}.param_offload"
        spellings[f"{role}.megatron.qat"] = f"{sharding}.qat"
        if role != "reward.reward_model":
            spellings[f"{role}.megatron.optimizer_offload"] = f"{sharding}.optimizer_offload"
            spellings[f"{role}.megatron.dtype"] = f"{sharding}.dtype"
    return spellings


SPELLINGS = _spellings()

TRANSLATIONS = {
    f"{{model_engine,{ROLES}.strategy}}": "`megatron`: FSDP2, with `actor_rollout_ref.fit_layout=true`",
    f"{MEGATRON}.{{tensor_model,pipeline_model,virtual_pipeline_model,expert_tensor}}_parallel_size": "FSDP2 over "
    "all ranks",
}

WITHOUT_EFFECT = (
    Rule(
        f"{{{MEGATRON}.{{*_parallel_size,sequence_parallel,dynamic_context_parallel,*_offload,"
        "use_distributed_optimizer,*mbridge,use_megatron_fsdp,use_remove_padding,pad_*,override_ddp_config},"
        f"{TRANSFORMER}.{{recompute_*,*_fusion,attention_backend,moe_token_dispatcher_type,moe_enable_deepep,"
        "moe_grouped_gemm,num_layers_in_*,account_for_*,*overlap*},"
        f"{OPTIM}.{{*offload*,overlap_*,use_precision_aware_optimizer}}}}",
        "it tunes Megatron's memory or kernels, and the planner arranges FSDP2",
    ),
    Rule(f"{TRANSFORMER}.moe_aux_loss_coeff", "there is no load-balancing loss, as in verl"),
    Rule(f"{MEGATRON}.dist_checkpointing_path", "the first weights come from the model's `path`"),
    Rule(
        "A.ref.megatron.{router_replay,override_transformer_config.moe_router_dtype}",
        "the reference never replays, and its routers compute in the type of the actor's",
    ),
)

REFUSED = (
    Rule(f"{MEGATRON}.seed", "`data.seed` and `rollout.seed` fix every random draw", (None, 42)),
    Rule(
        f"{MEGATRON}.use_dist_checkpointing",
        "Megatron's checkpoints are not read; remove the key, and give Hugging Face weights as the model's `path`",
        OFF,
    ),
    Rule("critic.megatron.router_replay", "only the actor replays routes", (None, "disabled")),
    Rule(f"{TRANSFORMER}.fp8*", "training is in bfloat16 or float32; remove the key", OFF),
    Rule(
        f"{TRANSFORMER}.{{moe_z_loss_coeff,moe_router_load_balancing_type}}",
        "routers have no loss of their own; remove the key",
        (*OFF, "none"),
    ),
    Rule(
        MEGATRON,
        "this key of Megatron's is not supported, and may change results; remove it, or change the architecture "
        "with the model's `override_config`",
        (None,),
    ),
    Rule(f"{OPTIM}.*_dtype", "the optimizer's state has the type `model_dtype`; remove the key", ("fp32", "float32")),
    Rule(f"{OPTIM}.weight_decay_incr_style", "the weight decay is constant; remove the key", (None, "constant")),
)


def translated(given: dict[str, Any]) -> dict[str, Any]:
    """Replace the keys of `TRANSLATIONS`.

    A size of 1 and an offload that is off are left to the planner: they fitted a layout that is not used.
    """
    if not _is_megatron(given):
        return given
    settings: dict[str, Any] = {FIT_LAYOUT: True}
    for key, value in given.items():
        size = _size_of(key)
        is_selector = key in SELECTORS and value == "megatron"
        is_default_size = size and value in (None, 1)
        is_sharded = size and size.becomes == "FSDP2"
        is_offload_off = ".megatron." in key and key.endswith("_offload") and not value
        if not (is_selector or is_default_size or is_sharded or is_offload_off):
            settings[key] = value
    return settings


def layout_line(given: dict[str, Any]) -> str | None:
    """What the run says of the keys that `translated` takes."""
    if not _is_megatron(given):
        return None
    by_role: dict[str, list[str]] = {}
    for key, value in given.items():
        size = _size_of(key)
        if size and value not in (None, 1):
            role = key.split(".")[-3]
            by_role.setdefault(role, []).append(f"{size.name} {value} to {size.becomes}")
    line = "Megatron is not used: its layout is mapped onto FSDP2, which changes no update"
    return "; ".join([line, *(f"{role}: {', '.join(sizes)}" for role, sizes in by_role.items())]) + "."


def _is_megatron(given: dict[str, Any]) -> bool:
    return any(given.get(key) == "megatron" for key in SELECTORS) or any(_size_of(key) for key in given)


def _size_of(key: str) -> Size | None:
    group, _, name = key.rpartition(".")
    return SIZES.get(name) if group.endswith(".megatron") else None
