"""The unset keys whose value follows from other keys."""

import logging
import os
from collections.abc import Collection, Mapping
from typing import Any

from verl_like.config.keys import expand
from verl_like.config.schema import Config
from verl_like.config.tree import flatten
from verl_like.errors import InputError

log = logging.getLogger(__name__)

ACTOR = "actor_rollout_ref.actor."
REFERENCE = "actor_rollout_ref.ref."
ROLLOUT = "actor_rollout_ref.rollout."
CORRECTION = "algorithm.rollout_correction."
FLASH_RL = {"bf16": None, "fp8": "fp8", "fp8_vllm": "fp8", "fp8_fast": "fp8", "fp8_vllm_fast": "fp8"}
READ_BY_WORKERS = expand(
    "A.{actor.policy_loss.loss_mode,rollout.agent.{agent_loop_config_path,function,environment},"
    "rollout.multi_turn.{tool_config_path,function_tool_path,interaction_config_path}}"
)


def inherited(config: Config, given: Collection[str]) -> dict[str, Any]:
    """All of `config` by dotted keys, with those values filled in. `given` are the keys that the user set."""
    values = dict(flatten(config.model_dump()))

    def if_null(key: str, value: Any) -> None:
        if values[key] is None:
            values[key] = value

    def unless_given(key: str, value: Any) -> None:
        if key not in given:
            values[key] = value

    if_null(ACTOR + "ppo_mini_batch_size", min(256, config.data.train_batch_size))
    if_null(ACTOR + "ppo_epochs", 1)
    if_null(ACTOR + "loss_agg_mode", "token-mean")
    if_null(ACTOR + "loss_scale_factor", config.data.max_response_length)
    if_null(ACTOR + "clip_ratio_low", config.actor.clip_ratio)
    if_null(ACTOR + "clip_ratio_high", config.actor.clip_ratio)

    for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode", "loss_scale_factor", "use_dynamic_bsz"):
        if_null(f"critic.{name}", values[ACTOR + name])
    if_null("critic.fsdp.dtype", config.actor.fsdp_config.dtype)
    if_null("critic.model.path", config.actor_rollout_ref.model.path)
    if_null(REFERENCE + "ulysses_sequence_parallel_size", config.actor.ulysses_sequence_parallel_size)
    if_null(REFERENCE + "log_prob_use_dynamic_bsz", config.actor.use_dynamic_bsz)

    validation = config.rollout.val_kwargs
    if_null(ROLLOUT + "log_prob_use_dynamic_bsz", config.actor.use_dynamic_bsz)
    if_null(ROLLOUT + "val_kwargs.temperature", 1.0 if validation.do_sample else 0.0)
    if_null(ROLLOUT + "val_kwargs.do_sample", bool(validation.temperature))
    for name in ("min_p", "repetition_penalty", "stop", "stop_token_ids"):
        if_null(f"{ROLLOUT}val_kwargs.{name}", values[ROLLOUT + name])
    if_null(ROLLOUT + "agent.default_agent_loop", next(iter(config.rollout.agent.programs), None))
    if_null(ROLLOUT + "agent.default_agent_loop", "tool_agent" if config.rollout.multi_turn.on else "single_turn_agent")
    if_null(ROLLOUT + "quantization", _flash_rl_quantization(config))
    engine_differs = values[ROLLOUT + "quantization"] or config.rollout.repetition_penalty != 1
    if engine_differs and not config.algorithm.rollout_correction.bypass_mode:
        unless_given(CORRECTION + "rollout_is", "token")

    replay_mode = config.actor.router_replay.mode
    if replay_mode == "disabled" and config.rollout.enable_rollout_routing_replay:
        values[ACTOR + "router_replay.mode"] = "measure"
    if replay_mode == "R2":
        values[ROLLOUT + "enable_rollout_routing_replay"] = False
    if_null(ROLLOUT + "enable_rollout_routing_replay", replay_mode in ("R3", "measure"))

    if_null("reward.reward_kwargs.max_resp_len", config.data.max_response_length)
    if config.reward.reward_manager.name in ("prime", "rate_limited"):
        unless_given("reward.on_error", "zero")
        unless_given("reward.on_timeout", "zero")

    if config.algorithm.adv_estimator in ("optimal_token_baseline", "tir_optimal_token_baseline"):
        values[ACTOR + "calculate_sum_pi_squared"] = True
    if config.algorithm.rollout_correction.reinforces and config.actor.policy_loss.loss_mode == "vanilla":
        values[ACTOR + "policy_loss.loss_mode"] = "gpg"
    for key in READ_BY_WORKERS:  # on a cluster, they have another current folder
        if _names_a_file(key, values[key]):
            values[key] = os.path.abspath(os.path.expanduser(values[key]))
    return values


def note_inheritance(config: Config, given: Mapping[str, Any]) -> None:
    """Say what a user might not expect."""
    if "algorithm.kl_ctrl.kl_coef" in given and config.algorithm.kl_ctrl.kl_coef and not config.uses_reference:
        log.warning("No effect: algorithm.kl_ctrl.kl_coef. For a KL penalty, set algorithm.use_kl_in_reward=true.")
    if config.actor.router_replay.mode == "R2" and given.get(ROLLOUT + "enable_rollout_routing_replay"):
        log.warning("No effect: %senable_rollout_routing_replay (R2 replays the trainer's own routes).", ROLLOUT)
    flash_rl = os.environ.get("FLASHRL_CONFIG")
    if flash_rl:
        log.info("FLASHRL_CONFIG=%s is taken as %squantization=%s.", flash_rl, ROLLOUT, FLASH_RL[flash_rl] or "null")


def _names_a_file(key: str, value: str | None) -> bool:
    if not value or "://" in value:
        return False
    return key.endswith("path") or ":" in value  # FILE.py:FUNCTION


def _flash_rl_quantization(config: Config) -> str | None:
    name = os.environ.get("FLASHRL_CONFIG")
    if not name:
        return None
    if name not in FLASH_RL or config.rollout.quantization not in (None, FLASH_RL[name]):
        raise InputError(
            f"FLASHRL_CONFIG={name} cannot be followed: Flash-RL's profiles are not needed, and are not read. Unset "
            f"it, and set {ROLLOUT}quantization to fp8 or int8."
        )
    return FLASH_RL[name]
