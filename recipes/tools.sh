#!/usr/bin/env bash
# GRPO on GSM8K with a calculator and a tool that checks answers. Only the model's own text is scored.
# Arguments are further overrides.
exec "$(dirname "$0")/grpo.sh" \
    actor_rollout_ref.rollout.multi_turn.tool_config_path="$(dirname "$0")/../examples/agents/gsm8k_tool.yaml" \
    actor_rollout_ref.rollout.multi_turn.function_tool_path=pkg://verl_like.agents.calculator \
    actor_rollout_ref.rollout.multi_turn.max_assistant_turns=5 \
    data.max_prompt_length=1024 \
    reward.score_observations=false \
    trainer.experiment_name=tools \
    "$@"
