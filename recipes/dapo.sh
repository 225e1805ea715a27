#!/usr/bin/env bash
# DAPO (Yu et al., 2025) on GSM8K: a higher upper clip, group filtering, a soft length limit and no KL.
# Arguments are further overrides.
exec "$(dirname "$0")/grpo.sh" \
    algorithm.filter_groups.enable=true \
    algorithm.filter_groups.metric=acc \
    data.gen_batch_size=768 \
    reward.reward_kwargs.overlong_buffer_cfg.enable=true \
    reward.reward_kwargs.overlong_buffer_cfg.len=256 \
    actor_rollout_ref.actor.use_kl_loss=false \
    actor_rollout_ref.actor.clip_ratio_high=0.28 \
    actor_rollout_ref.actor.clip_ratio_c=10 \
    actor_rollout_ref.actor.ppo_mini_batch_size=32 \
    actor_rollout_ref.rollout.n=16 \
    trainer.experiment_name=dapo \
    "$@"
