"""Rules that tie several settings together. They open no file."""

import logging
import os
from collections.abc import Iterator

from verl_like.config.distillation_checks import distillation_problems, distillation_warnings
from verl_like.config.schema import Config
from verl_like.errors import InputError

log = logging.getLogger(__name__)
A = "actor_rollout_ref"
DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# The vLLM arguments that correctness rests on.
RESERVED_VLLM_ARGUMENTS = (
    "model", "dtype", "load_format", "distributed_executor_backend", "tensor_parallel_size", "pipeline_parallel_size",
    "data_parallel_size", "generation_config", "override_generation_config", "logprobs_mode", "enable_sleep_mode",
    "quantization", "seed",
)  # fmt: skip


def check(config: Config) -> None:
    problems = [
        *_batch_problems(config),
        *_algorithm_problems(config),
        *_mode_problems(config),
        *_other_problems(config),
        *distillation_problems(config),
    ]
    if problems:
        raise InputError("\n".join(problems))
    for warning in (*_warnings(config), *distillation_warnings(config)):
        log.warning(warning)


def declared_environment(config: Config) -> dict[str, str]:
    """The variables that every worker and reward process must see."""
    runtime = config.ray_kwargs.ray_init.get("runtime_env") or {}
    given = runtime.get("env_vars") or {} if isinstance(runtime, dict) else None
    if not isinstance(given, dict):
        raise InputError("Give each variable as ray_kwargs.ray_init.runtime_env.env_vars.NAME=VALUE.")
    forwarded = {name: os.environ[name] for name in config.trainer.forward_env if name in os.environ}
    return forwarded | {name: str(value) for name, value in given.items()}


def _batch_problems(config: Config) -> Iterator[str]:
    batch = config.data.train_batch_size
    for role in ("actor", "critic") if config.uses_critic else ("actor",):
        name = config.learner_key(role)
        learner = config.learner(role)
        if (learner.ppo_mini_batch_size or 0) > batch:
            yield (
                f"{name}.ppo_mini_batch_size={learner.ppo_mini_batch_size} exceeds data.train_batch_size={batch}. "
                f"Both count prompts; use 1 to {batch}."
            )
            return
        if learner.ppo_micro_batch_size and learner.ppo_micro_batch_size_per_gpu:
            yield f"Set only one of {name}.ppo_micro_batch_size and {name}.ppo_micro_batch_size_per_gpu."
    limit = config.rollout.max_model_len
    if limit is not None and limit <= config.data.max_prompt_length:
        yield (
            f"{A}.rollout.max_model_len={limit} leaves no room for a response after "
            f"data.max_prompt_length={config.data.max_prompt_length}."
        )


def _algorithm_problems(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    loss = config.actor.policy_loss
    reward = config.reward
    if algorithm.adv_estimator == "gae" and config.critic.enable is False and config.learns_from_rewards:
        yield "algorithm.adv_estimator=gae needs the critic that critic.enable=false turns off."
    if algorithm.adv_estimator == "grpo_passk" and config.rollout.n < 2:
        yield f"algorithm.adv_estimator=grpo_passk needs {A}.rollout.n of 2 or more."
    if algorithm.adv_estimator == "gdpo" and not algorithm.gdpo_reward_keys:
        yield "algorithm.adv_estimator=gdpo needs algorithm.gdpo_reward_keys."
    if loss.loss_mode == "dro" and loss.dro_beta is None:
        yield f"loss_mode=dro needs {A}.actor.policy_loss.dro_beta."
    function = reward.custom_reward_function
    for key, weights, names in (
        ("algorithm.gdpo_reward_weights", algorithm.gdpo_reward_weights, algorithm.gdpo_reward_keys),
        ("reward.custom_reward_function.weights", function.weights, function.name),
    ):
        if weights is not None and len(weights) != len(names):
            yield f"{key} has {len(weights)} entries, for {len(names)}: {', '.join(names)}."
    filtering = algorithm.filter_groups
    if filtering.enable and filtering.metric == "seq_final_reward" and algorithm.use_kl_in_reward:
        yield "algorithm.filter_groups.metric=seq_final_reward is never constant under a KL penalty. Use seq_reward."

    correction = algorithm.rollout_correction
    try:
        correction.weight_bounds()
        correction.rejections()
    except ValueError as error:
        yield f"algorithm.rollout_correction.{error}."
    if correction.loss_type == "reinforce" and not (correction.bypass_mode and loss.loss_mode == "gpg"):
        yield "algorithm.rollout_correction.loss_type=reinforce needs bypass_mode=true, and no other loss_mode."

    yield from reward.problems()


def _mode_problems(config: Config) -> Iterator[str]:
    mode = config.trainer.v1
    rollout = config.rollout
    if mode.is_separate and not rollout.nnodes:
        yield f"trainer.v1.trainer_mode=separate_async needs {A}.rollout.nnodes, the nodes of the pool that generates."
    if rollout.nnodes and not mode.is_separate:
        yield f"{A}.rollout.nnodes={rollout.nnodes} needs trainer.v1.trainer_mode=separate_async."
    if mode.is_async and rollout.over_sample_rate:
        yield (
            f"{A}.rollout.over_sample_rate aborts the longest responses, which trainer.v1.trainer_mode="
            f"{mode.trainer_mode} carries into the next step. Remove one of the two keys."
        )


def _other_problems(config: Config) -> Iterator[str]:
    trainer = config.trainer
    if not config.actor_rollout_ref.model.path:
        yield f"{A}.model.path is not set. Give a Hugging Face folder or hub id."
    if not config.data.train_files and not trainer.val_only:
        yield "data.train_files is empty."
    if not config.data.val_files and trainer.validates:
        yield "data.val_files is empty. Give a file, or set trainer.val_before_train=false and trainer.test_freq=-1."
    if bool(config.data.custom_cls.path) != bool(config.data.custom_cls.name):
        yield "Set both data.custom_cls.path and data.custom_cls.name, or neither."
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield "trainer.resume_mode=resume_path needs trainer.resume_from_path."
    if "global_step_" in (trainer.resume_from_path or "") and trainer.resume_mode != "resume_path":
        yield "trainer.resume_from_path is read only with trainer.resume_mode=resume_path."
    for name in trainer.forward_env:
        if name not in os.environ:
            yield f"trainer.forward_env names {name}, which is not set in this shell."
    for name in declared_environment(config).keys() & DEVICE_VARIABLES:
        yield f"{name} is set per worker and cannot be passed by trainer.forward_env or runtime_env.env_vars."
    for name in config.rollout.engine_kwargs.vllm.keys() & RESERVED_VLLM_ARGUMENTS:
        yield f"{A}.rollout.engine_kwargs.vllm.{name} is set by the trainer; use the keys under {A}.rollout."
    if config.rollout.quantization and config.rollout.name in ("native", "hf"):
        yield f"{A}.rollout.quantization needs vLLM; set {A}.rollout.name=vllm."


def _warnings(config: Config) -> Iterator[str]:
    rollout = config.rollout
    if config.algorithm.adv_estimator == "grpo" and rollout.n == 1 and config.learns_from_rewards:
        yield f"GRPO with {A}.rollout.n=1 has no baseline: each advantage is the reward itself."
    elif rollout.n > 1 and not (rollout.do_sample and rollout.temperature):
        yield f"Greedy rollouts give {rollout.n} equal responses per prompt."
    algorithm = config.algorithm
    shaping = config.reward.reward_kwargs
    if shaping.overlong_buffer_cfg.enable and shaping.overlong_buffer_cfg.len > (shaping.max_resp_len or 0):
        yield f"The overlong buffer is longer than a response's {shaping.max_resp_len} tokens, so all are penalised."
    if config.trainer.resume_from_path and config.trainer.resume_mode != "resume_path":  # it names no checkpoint
        yield "No effect: trainer.resume_from_path, without trainer.resume_mode=resume_path."
    if config.data.gen_batch_size not in (None, config.prompts_per_round):
        yield "No effect: data.gen_batch_size, without algorithm.filter_groups.enable=true."
    truncates = rollout.top_k > 0 or rollout.top_p < 1 or rollout.min_p > 0
    if algorithm.rollout_correction.on and truncates and not rollout.keep_sampling_mask:
        yield (
            "Rollout correction compares the engine's log-probs after top-k, top-p and min-p with the trainer's "
            f"without. With {A}.rollout.keep_sampling_mask=true, both are after."
        )
    if config.trainer.v1.is_async and not algorithm.rollout_correction.on:
        yield "Tokens of older weights are trained without a correction: algorithm.rollout_correction.rollout_is=null."
    masters = {f"{A}.actor.fsdp_config": config.actor.fsdp_config, "critic.fsdp": config.critic.fsdp}
    for name, fsdp in masters.items():
        if fsdp.model_dtype == "bfloat16":
            yield f"{name}.model_dtype=bfloat16 loses every update smaller than about 1/256 of its weight."
