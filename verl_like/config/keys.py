"""The keys of verl that are not fields of the schema: other spellings, keys without effect, and refused ones.

`A.` stands for `actor_rollout_ref.`. A key also covers everything below it, and `{a,b}` lists alternatives.
"""

import re
from dataclasses import dataclass
from typing import Any

OFF: tuple[Any, ...] = (None, False, 0, [], "")


@dataclass(frozen=True)
class Rule:
    """`keys` have no effect at the `harmless` values (None: at any value) and are refused at all others."""

    keys: str
    reason: str
    harmless: tuple[Any, ...] | None = None


SPELLINGS = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "critic.model.fsdp_config": "critic.fsdp",
    "A.actor.grad_clip": "A.actor.optim.clip_grad",
    "critic.grad_clip": "critic.optim.clip_grad",
    "A.actor.optim.warmup_style": "A.actor.optim.lr_scheduler_type",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    "A.actor.fsdp_config.ulysses_sequence_parallel_size": "A.actor.ulysses_sequence_parallel_size",
    "A.ref.fsdp_config.ulysses_sequence_parallel_size": "A.ref.ulysses_sequence_parallel_size",
    "critic.fsdp.ulysses_sequence_parallel_size": "critic.ulysses_sequence_parallel_size",
    "A.rollout.prompt_length": "data.max_prompt_length",
    "A.rollout.response_length": "data.max_response_length",
    "A.nccl_timeout": "trainer.stall_timeout",
    "ray_init": "ray_kwargs.ray_init",
    "trainer.profile_steps": "global_profiler.steps",
}

RULES = (
    Rule("{A.model,critic.model}.use_remove_padding", "sequences are always packed"),
    Rule(
        "{A.model.use_fused_kernels,A.model.fused_kernel_options,A.model.use_liger,"
        "A.actor.entropy_from_logits_with_chunking,A.actor.entropy_checkpointing,"
        "A.actor.fsdp_config.entropy_checkpointing,A.ref.entropy_from_logits_with_chunking}",
        "the head always works in chunks, and blocks are compiled",
    ),
    Rule("A.ref.use_torch_compile", "the actor's `use_torch_compile` holds for every model"),
    Rule(
        "{A.actor,A.ref,critic,A.actor.fsdp_config,A.ref.fsdp_config,critic.fsdp}.strategy",
        "training always uses FSDP2; Megatron and other back ends are not supported",
        ("fsdp", "fsdp2"),
    ),
    Rule(
        "{A.actor.fsdp_config,A.ref.fsdp_config,critic.fsdp}.{use_orig_params,forward_prefetch,wrap_policy}",
        "FSDP2 shards and prefetches block by block",
    ),
    Rule("{A.model,critic.model}.use_shm", "each rank reads only its own shard of the weights"),
    Rule("trainer.balance_batch", "ranks are always balanced, and that never changes a mini-batch"),
    Rule("data.{dataloader_num_workers,filter_overlong_prompts_workers}", "prompts are tokenised once, at the start"),
    Rule("data.return_raw_chat", "messages are always kept"),
    Rule("data.validation_shuffle", "validation results do not depend on the order"),
    Rule("A.hybrid_engine", "all roles share the devices; the asynchronous trainers are not supported", (True,)),
    Rule("A.rollout.mode", "generation is always on-policy", ("sync", "async")),
    Rule(
        "A.rollout.{load_format,layered_summon,update_weights_bucket_megabytes,multi_stage_wake_up,"
        "checkpoint_engine.update_weights_bucket_megabytes}",
        "the engine always gets the actor's weights, layer by layer",
    ),
    Rule("A.rollout.disable_log_stats", "the engine logs no statistics of its own"),
    Rule("global_profiler.tool", "the torch profiler is the only one; set `global_profiler.steps`", (None, "torch")),
    Rule("{A.actor,A.ref,critic}.megatron", "Megatron is not supported; remove the key to train with FSDP2", ()),
    Rule("{async_training,rollout}", "the asynchronous trainers are not supported; remove the key", ()),
    Rule("A.model.{lora_rank,lora_adapter_path}", "LoRA is not supported", OFF),
    Rule("A.rollout.quantization", "8-bit rollout is not supported", OFF),
    Rule("A.rollout.multi_turn", "multi-turn rollout is not supported", OFF),
    Rule("{reward_model,reward.reward_model}.enable", "reward models are not supported; use a reward function", OFF),
)


def expand(pattern: str) -> list[str]:
    """The full keys that a pattern stands for."""
    found = re.search(r"\{([^{}]*)\}", pattern)
    if not found:
        return [re.sub(r"^A\.", "actor_rollout_ref.", pattern)]
    head, tail = pattern[: found.start()], pattern[found.end() :]
    return [key for choice in found[1].split(",") for key in expand(head + choice + tail)]


def covers(prefix: str, key: str) -> bool:
    return key == prefix or key.startswith(prefix + ".")


FULL_SPELLINGS = {expand(old)[0]: expand(new)[0] for old, new in SPELLINGS.items()}
FULL_RULES = {key: rule for rule in RULES for key in expand(rule.keys)}


def canonical(key: str) -> str:
    for old, new in FULL_SPELLINGS.items():
        if covers(old, key):
            return canonical(new + key[len(old) :])
    return key


def rule_for(key: str) -> Rule | None:
    """The rule with the longest prefix of `key`."""
    prefixes = [prefix for prefix in FULL_RULES if covers(prefix, key)]
    return FULL_RULES[max(prefixes, key=len)] if prefixes else None
