#!/usr/bin/env bash
# GRPO on GSM8K with an agent that is written for OpenAI's API. Needs the `agents` extra. Arguments are further overrides.
exec "$(dirname "$0")/grpo.sh" \
    actor_rollout_ref.rollout.agent.function="$(dirname "$0")/../examples/agents/gsm8k_agent.py:run" \
    data.max_prompt_length=1024 \
    trainer.experiment_name=agent \
    "$@"
