#!/usr/bin/env bash
# RLOO (Ahmadian et al., 2024) on GSM8K, with the KL in the reward.
# Arguments are further overrides.
exec "$(dirname "$0")/grpo.sh" \
    algorithm.adv_estimator=rloo \
    algorithm.use_kl_in_reward=true \
    actor_rollout_ref.actor.use_kl_loss=false \
    trainer.experiment_name=rloo \
    "$@"
