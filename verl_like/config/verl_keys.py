"""The keys of verl's PPO trainers that are no fields of the schema."""

from typing import Any

from verl_like.config import async_keys, distillation_keys, megatron_keys, sampling_keys
from verl_like.config.keys import OFF, Dialect, Rule
from verl_like.config.schema import Config

FSDP = "{A.actor.fsdp_config,A.ref.fsdp_config,critic.fsdp,reward.reward_model.fsdp_config}"
MODEL = "{A.model,critic.model}"
REWARD_MODEL = "reward.reward_model"

SPELLINGS = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model": REWARD_MODEL,
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.overlong_buffer": "reward.reward_kwargs.overlong_buffer_cfg",
    "reward_model.num_workers": "reward.num_workers",
    "{sandbox_fusion,reward_model.sandbox_fusion}": "reward.sandbox_fusion",
    "reward_model.model": REWARD_MODEL,
    "reward_model.model.path": f"{REWARD_MODEL}.model_path",
    "reward_model.reward_loop_source": "reward.reward_manager.source",
    "reward_model.reward_loop_module_path": "reward.reward_manager.module.path",
    "reward_model.reward_loop_class_name": "reward.reward_manager.module.name",
    "critic.model.fsdp_config": "critic.fsdp",
    "A.actor.grad_clip": "A.actor.optim.clip_grad",
    "critic.grad_clip": "critic.optim.clip_grad",
    "A.actor.optim.warmup_style": "A.actor.optim.lr_scheduler_type",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    "A.actor.fsdp_config.ulysses_sequence_parallel_size": "A.actor.ulysses_sequence_parallel_size",
    "A.ref.fsdp_config.ulysses_sequence_parallel_size": "A.ref.ulysses_sequence_parallel_size",
    "critic.fsdp.ulysses_sequence_parallel_size": "critic.ulysses_sequence_parallel_size",
    "A.actor.fsdp_config.use_torch_compile": "A.actor.use_torch_compile",
    "A.actor.dtype": "A.actor.fsdp_config.dtype",
    "A.actor.loss_mode": "A.actor.policy_loss.loss_mode",
    **{f"A.actor.{name}": f"A.actor.policy_loss.{name}" for name in ("clip_cov_ratio", "clip_cov_lb", "clip_cov_ub")},
    **{f"A.actor.policy_loss.{name}": f"A.actor.{name}" for name in ("tau_pos", "tau_neg")},
    "A.model.enable_activation_offloading": "A.model.enable_activation_offload",
    "A.rollout.trust_remote_code": "A.model.trust_remote_code",
    "A.rollout.prompt_length": "data.max_prompt_length",
    "A.rollout.response_length": "data.max_response_length",
    "A.rollout.n_val": "A.rollout.val_kwargs.n",
    "A.rollout.val_temperature": "A.rollout.val_kwargs.temperature",
    "A.rollout.multi_turn.max_turns": "A.rollout.multi_turn.max_assistant_turns",
    "A.rollout.enable_sleep_mode": "A.rollout.free_cache_engine",
    "A.nccl_timeout": "trainer.stall_timeout",
    "ray_init": "ray_kwargs.ray_init",
    "trainer.profile_steps": "global_profiler.steps",
    "trainer.val_generations_to_log_to_wandb": "trainer.log_val_generations",
    **async_keys.SPELLINGS,
    **megatron_keys.SPELLINGS,
}

# Keys that stand for other keys with other values, in the words of docs/settings.md. See `translated`.
TRANSLATIONS = {
    "A.actor.{imp_ratio_cap,tis_imp_ratio_cap}": "above 0: `rollout_correction.rollout_is=token`, with this threshold",
    "algorithm.{rollout_is,rollout_is_threshold,rollout_is_threshold_lower,rollout_is_level,rollout_is_mode,"
    "rollout_is_veto_threshold}": "verl 0.6.0's form of `algorithm.rollout_correction`",
    "algorithm.rollout_correction.use_policy_gradient": "true: `loss_type=reinforce`",
    "trainer.remove_previous_ckpt_in_save": "true: `max_actor_ckpt_to_keep=1` and `max_critic_ckpt_to_keep=1`",
    **async_keys.TRANSLATIONS,
    **megatron_keys.TRANSLATIONS,
}

WITHOUT_EFFECT = (
    Rule(
        f"{{{MODEL}.use_remove_padding,A.actor.use_remove_padding,{REWARD_MODEL}.use_remove_padding,"
        f"{{A.actor,A.ref,{FSDP}}}.{{pad_to_length,pad_to_length_bucket}}}}",
        "sequences are always packed",
    ),
    Rule("A.actor.use_prefix_grouper", "each prompt is always computed once for its group"),
    Rule(
        f"{{{{{MODEL},A.actor,{REWARD_MODEL}}}.{{use_fused_kernels,fused_kernel_options,use_liger,tiled_mlp}},"
        f"{{A.actor,A.ref,{FSDP}}}.{{entropy_from_logits_with_chunking,entropy_from_logits_chunk_size,"
        "entropy_checkpointing}}",
        "the head always works in chunks, and blocks are compiled",
    ),
    Rule("A.actor.router_replay.{record_file,replay_file}", "routes travel with their batch, and are in no file"),
    Rule("A.actor.calculate_entropy", "the entropy is always computed"),
    Rule(f"{MODEL}.override_config.attn_implementation", "the attention kernel is chosen for each call"),
    Rule("{A.ref,A.ref.fsdp_config,critic.fsdp}.use_torch_compile", "the actor's holds for every model"),
    Rule(
        f"{FSDP}.{{use_orig_params,forward_prefetch,wrap_policy,forward_only,grad_offload,turbo_config,"
        "min_num_params,use_no_sync_for_gradient_accumulation}",
        "the planner arranges FSDP2",
    ),
    Rule(
        "{A.ref.dtype,A.ref.fsdp_config.{dtype,model_dtype,optimizer_offload}}",
        "the reference has no optimizer, and is held in the type that the actor computes in",
    ),
    Rule(f"{{{MODEL},data,{REWARD_MODEL}}}.use_shm", "each rank reads only its own shard of the weights"),
    Rule(
        f"{{{FSDP}.{{seed,full_determinism}},A.rollout.full_determinism,{{A.actor,critic}}.data_loader_seed}}",
        "`data.seed` and `rollout.seed` fix every random draw",
    ),
    Rule(
        "{{A.actor,A.ref,critic}.rollout_n,{A.actor,critic}.optim.total_training_steps,critic.forward_micro_batch_size,"
        "critic.model.{custom_chat_template,tokenizer_path},A.rollout.limit_images,"
        "data.{tool_config_path,function_tool_path,image_patch_size}}",
        "it follows from other settings",
    ),
    Rule("{A.actor,critic}.checkpoint.{async_save,strict}", "saves run in the background wherever memory allows"),
    Rule("trainer.balance_batch", "ranks are always balanced, and that never changes a mini-batch"),
    Rule("data.{dataloader_num_workers,filter_overlong_prompts_workers}", "prompts are tokenised once, at the start"),
    Rule(
        "data.{return_raw_chat,return_raw_input_ids,return_full_prompt,return_multi_modal_inputs}",
        "messages and images are always kept",
    ),
    Rule("data.validation_shuffle", "validation results do not depend on the order"),
    Rule(
        "{A.rollout.{load_format,layered_summon,update_weights_bucket_megabytes,multi_stage_wake_up,checkpoint_engine},"
        f"{MODEL}.lora}}",
        "the engine always gets the actor's weights, layer by layer, with LoRA merged",
    ),
    Rule(
        "A.rollout.{data_parallel_size,expert_parallel_size,pipeline_model_parallel_size,scheduling_policy,"
        "skip_tokenizer_init,router_config_path,disaggregation,engine_kwargs.trtllm,"
        "engine_kwargs.vllm.{disable_mm_preprocessor_cache,swap_space}}",
        "it tunes a kind of engine that is not used; there is one engine per tensor-parallel group",
    ),
    Rule(
        "A.rollout.{agent.num_workers,multi_turn.{use_inference_chat_template,tokenization_sanity_check_mode}}",
        "episodes run beside each engine, and their sampled ids are never tokenised again",
    ),
    Rule(f"{REWARD_MODEL}.launch_reward_fn_async", "rewards always overlap with generation"),
    Rule(f"{REWARD_MODEL}.rollout.free_cache_engine", "a judge on the trainer's GPUs always sleeps between its turns"),
    Rule(
        f"{REWARD_MODEL}.rollout.{{load_format,data_parallel_size,expert_parallel_size,pipeline_model_parallel_size,"
        "skip_tokenizer_init,disable_log_stats,limit_images}",
        "a judge reads its weights from its files, and has one engine per tensor-parallel group",
    ),
    Rule("A.rollout.moe_load_balance_metrics_interval", "the trainer logs the experts' load at every step"),
    Rule("algorithm.filter_groups.max_inflight_gen_batches", "a group that fails is replaced at once"),
    Rule(
        "{A.rollout.{disable_log_stats,trace,prometheus},"
        f"{{actor_rollout_ref,A.actor,A.ref,A.rollout,critic,{REWARD_MODEL}}}.profiler,trainer.npu_profile,"
        "trainer.{controller,worker}_nsight_options,ray_kwargs.{timeline_json_file,ray_init.timeline_json_file},"
        "global_profiler.{tool,global_tool_config,profile_continuous_steps,relocate_results,"
        "finish_hook_{cmd,ranks,all_ranks}}}",
        "the only profiler is torch's, for `global_profiler.steps`",
    ),
    Rule(
        "{hydra,transfer_queue,trainer.{use_legacy_worker_impl,use_v1,ray_wait_register_center_timeout,"
        "esi_redundant_time,del_local_ckpt_after_load}}",
        "it concerns verl's inner workings",
    ),
    Rule(
        f"{{skip,data.audio_key,{{A.actor,A.rollout,{FSDP}}}.qat,{{{MODEL},A.rollout}}.mtp}}",
        "it belongs to a feature that is off",
    ),
    *async_keys.WITHOUT_EFFECT,
    *distillation_keys.WITHOUT_EFFECT,
    *megatron_keys.WITHOUT_EFFECT,
    *sampling_keys.WITHOUT_EFFECT,
)

REFUSED = (
    Rule(
        f"{{{{A.actor,A.ref,critic,{REWARD_MODEL},{FSDP}}}.strategy,model_engine,A.actor.model_engine}}",
        "training always uses FSDP2, and only Megatron's layout is mapped onto it",
        ("fsdp", "fsdp2", "dp"),
    ),
    Rule("A.rollout.mode", "`trainer.v1.trainer_mode` selects asynchronous training", ("sync", "async")),
    Rule("A.rollout.logprobs_mode", "log-probs are those of the sampled distribution", ("processed_logprobs",)),
    Rule("A.rollout.engine_kwargs.dynamo", "Dynamo is not supported; remove the key", OFF),
    Rule("{A.rollout.n_agent,A.actor.state_masking,retriever}", "use `rollout.n`, and a tool for the search", OFF),
    Rule(
        "{A.actor,critic}.optim.{optimizer,optimizer_impl,override_optimizer_config}",
        "the optimizer is AdamW",
        (None, "AdamW", "adam", "torch.optim"),
    ),
    Rule(
        f"{FSDP}.mixed_precision.{{reduce_dtype,buffer_dtype}}",
        "reductions and buffers are float32; remove the key",
        ("fp32", "float32"),
    ),
    Rule(
        f"{{{{{MODEL},{REWARD_MODEL}}}.{{hf_config_path,external_lib}},{{A.model,{REWARD_MODEL}}}.tokenizer_path,"
        "data.{tokenizer,mm_processor_kwargs}}",
        "config, tokenizer, image settings and code come from the model's folder; put them there",
        OFF,
    ),
    Rule("A.ref.model", "the reference is always the starting policy", OFF),
    Rule(f"{MODEL}.lora.{{rank,adapter_path}}", "use `lora_rank` and `lora_adapter_path`", OFF),
    Rule(
        f"{{{{A.actor,A.rollout,{FSDP}}}.qat.enable,{{{MODEL},A.rollout}}.mtp.enable,"
        "skip.{rollout,rollout_tq,async_rollout}.enable,A.rollout.{quantization_config_file,"
        "use_fire_sampling,multi_turn.num_repeat_rollouts}}",
        "this feature is not supported; remove the key",
        OFF,
    ),
    Rule(
        f"{{data.{{filter_accuracy,accuracy_lower_bound,accuracy_upper_bound,oversample_factor}},{REWARD_MODEL}."
        "{mini_batch_size,beta_train,optim,update}}",
        "the PRIME recipe is not supported; `algorithm.filter_groups` drops groups with equal rewards",
        OFF,
    ),
    Rule(
        "{data.{sampler,datagen},trainer.{checkpoint_callback_class,v1.sampler.custom_sampler},"
        "A.rollout.agent.custom_async_server}",
        "classes that plug into verl's loop are not supported; see examples/best_of_n.py for a loop of your own",
        OFF,
    ),
    Rule("trainer.default_hdfs_dir", "HDFS is not supported; mount it, and set `trainer.default_local_dir`", OFF),
    *megatron_keys.REFUSED,
    *sampling_keys.REFUSED,
)

PPO = Dialect(Config, SPELLINGS, (*WITHOUT_EFFECT, *REFUSED))


def translated(given: dict[str, Any]) -> dict[str, Any]:
    """Replace the keys of `TRANSLATIONS`."""
    given = dict(given)
    for name, value in _old_forms_of_correction(given).items():
        given[f"algorithm.rollout_correction.{name}"] = value
    if given.pop("trainer.remove_previous_ckpt_in_save", False):
        given["trainer.max_actor_ckpt_to_keep"] = 1
        given["trainer.max_critic_ckpt_to_keep"] = 1
    given = megatron_keys.translated(given)
    given = distillation_keys.translated(given)
    return async_keys.translated(given)


def _old_forms_of_correction(given: dict[str, Any]) -> dict[str, Any]:
    """Removes them from `given`, and returns what they mean under `algorithm.rollout_correction`."""
    meant: dict[str, Any] = {}
    for name in ("imp_ratio_cap", "tis_imp_ratio_cap"):
        cap = given.pop(f"actor_rollout_ref.actor.{name}", None)
        if cap and not (isinstance(cap, int | float) and cap < 0):
            meant |= {"rollout_is": "token", "rollout_is_threshold": cap}

    upper = given.pop("algorithm.rollout_is_threshold", None)
    lower = given.pop("algorithm.rollout_is_threshold_lower", None)
    level = given.pop("algorithm.rollout_is_level", None)
    mode = given.pop("algorithm.rollout_is_mode", None)
    veto = given.pop("algorithm.rollout_is_veto_threshold", 1e-4)
    if given.pop("algorithm.rollout_is", False) and upper:
        meant |= {"rollout_is": level or "token", "rollout_is_threshold": upper, "rollout_token_veto_threshold": veto}
        if mode not in (None, "truncate"):
            meant["rollout_is_threshold"] = f"{lower or ''}_{upper}" if mode == "mask" else mode
    if given.pop("algorithm.rollout_correction.use_policy_gradient", False):
        meant["loss_type"] = "reinforce"
    return meant
