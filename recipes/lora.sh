#!/usr/bin/env bash
# GRPO on GSM8K that trains only a LoRA adapter.
# Arguments are further overrides.
exec "$(dirname "$0")/grpo.sh" \
    actor_rollout_ref.model.lora_rank=32 \
    actor_rollout_ref.model.lora_alpha=32 \
    actor_rollout_ref.actor.optim.lr=3e-5 \
    trainer.experiment_name=lora \
    "$@"
