"""The unset keys whose value follows from other keys."""

import logging
import os
from collections.abc import Collection
from typing import Any

from verl_like.config.keys import expand
from verl_like.config.schema import Config
from verl_like.errors import InputError

log = logging.getLogger(__name__)

ACTOR, ROLLOUT, CORRECTION = "actor_rollout_ref.actor.", "actor_rollout_ref.rollout.", "algorithm.rollout_correction."
FLASH_RL = {"bf16": None, "fp8": "fp8", "fp8_vllm": "fp8", "fp8_fast": "fp8", "fp8_vllm_fast": "fp8"}
READ_BY_WORKERS = expand(
    "A.{actor.policy_loss.loss_mode,rollout.agent.agent_loop_config_path,"
    "rollout.multi_turn.{tool_config_path,function_tool_path,interaction_config_path}}"
)


def inherited(config: Config, flat: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """`flat` is `config` by dotted keys, and `given` are the keys that the user set."""

    def default(key: str, value: Any) -> None:
        if flat[key] is None:
            flat[key] = value

    def unless_given(key: str, value: Any) -> None:
        if key not in given:
            flat[key] = value

    default(ACTOR + "ppo_mini_batch_size", min(256, config.data.train_batch_size))
    default(ACTOR + "ppo_epochs", 1)
    default(ACTOR + "loss_agg_mode", "token-mean")
    default(ACTOR + "loss_scale_factor", config.data.max_response_length)
    default(ACTOR + "clip_ratio_low", config.actor.clip_ratio)
    default(ACTOR + "clip_ratio_high", config.actor.clip_ratio)
    for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode", "loss_scale_factor", "use_dynamic_bsz"):
        default(f"critic.{name}", flat[ACTOR + name])
    default("critic.fsdp.dtype", config.actor.fsdp_config.dtype)
    default("critic.model.path", config.actor_rollout_ref.model.path)
    default("actor_rollout_ref.ref.ulysses_sequence_parallel_size", config.actor.ulysses_sequence_parallel_size)
    for section in ("ref", "rollout"):
        default(f"actor_rollout_ref.{section}.log_prob_use_dynamic_bsz", config.actor.use_dynamic_bsz)
    default(ROLLOUT + "val_kwargs.temperature", float(bool(config.rollout.val_kwargs.do_sample)))
    default(ROLLOUT + "val_kwargs.do_sample", bool(config.rollout.val_kwargs.temperature))
    default("reward.reward_kwargs.max_resp_len", config.data.max_response_length)
    default(ROLLOUT + "agent.default_agent_loop", "tool_agent" if config.rollout.multi_turn.on else "single_turn_agent")

    if "algorithm.kl_ctrl.kl_coef" in given and config.algorithm.kl_ctrl.kl_coef and not config.uses_reference:
        log.warning("No effect: algorithm.kl_ctrl.kl_coef. For a KL penalty, set algorithm.use_kl_in_reward=true.")
    if config.reward.reward_manager.name == "prime":
        unless_given("reward.on_error", "zero")
        unless_given("reward.on_timeout", "zero")
    if config.algorithm.adv_estimator in ("optimal_token_baseline", "tir_optimal_token_baseline"):
        flat[ACTOR + "calculate_sum_pi_squared"] = True
    if config.algorithm.rollout_correction.reinforces and config.actor.policy_loss.loss_mode == "vanilla":
        flat[ACTOR + "policy_loss.loss_mode"] = "gpg"
    if flash_rl := os.environ.get("FLASHRL_CONFIG"):
        default(ROLLOUT + "quantization", _flash_rl_quantization(flash_rl, config))
    if flat[ROLLOUT + "quantization"] and not config.algorithm.rollout_correction.bypass_mode:
        unless_given(CORRECTION + "rollout_is", "token")
    for key in READ_BY_WORKERS:  # on a cluster, they have another current folder
        if flat[key] and "://" not in flat[key] and (key.endswith("path") or ":" in flat[key]):
            flat[key] = os.path.abspath(os.path.expanduser(flat[key]))
    return flat


def _flash_rl_quantization(name: str, config: Config) -> str | None:
    if name not in FLASH_RL or config.rollout.quantization not in (None, FLASH_RL[name]):
        raise InputError(
            f"FLASHRL_CONFIG={name} cannot be followed: Flash-RL's profiles are not needed, and are not read. Unset "
            f"it, and set {ROLLOUT}quantization to fp8 or int8."
        )
    log.info("FLASHRL_CONFIG=%s is taken as %squantization=%s.", name, ROLLOUT, FLASH_RL[name] or "null")
    return FLASH_RL[name]
