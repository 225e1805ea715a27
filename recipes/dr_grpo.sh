#!/usr/bin/env bash
# Dr. GRPO (Liu et al., 2025) on GSM8K: no division by a group's spread or a response's length.
# Arguments are further overrides.
exec "$(dirname "$0")/grpo.sh" \
    algorithm.norm_adv_by_std_in_grpo=false \
    actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-sum-norm \
    actor_rollout_ref.actor.use_kl_loss=false \
    trainer.experiment_name=dr_grpo \
    "$@"
