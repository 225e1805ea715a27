#!/usr/bin/env bash
# GSPO (Zheng et al., 2025) on GSM8K: one ratio per response.
# Arguments are further overrides.
exec "$(dirname "$0")/grpo.sh" \
    actor_rollout_ref.actor.policy_loss.loss_mode=gspo \
    actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean \
    actor_rollout_ref.actor.clip_ratio_low=0.0003 \
    actor_rollout_ref.actor.clip_ratio_high=0.0004 \
    actor_rollout_ref.actor.ppo_mini_batch_size=64 \
    actor_rollout_ref.actor.use_kl_loss=false \
    trainer.experiment_name=gspo \
    "$@"
