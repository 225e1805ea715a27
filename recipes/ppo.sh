#!/usr/bin/env bash
# PPO with a critic (Schulman et al., 2017) on GSM8K.
# Arguments are further overrides.
exec "$(dirname "$0")/grpo.sh" \
    algorithm.adv_estimator=gae \
    algorithm.use_kl_in_reward=true \
    actor_rollout_ref.actor.use_kl_loss=false \
    actor_rollout_ref.rollout.n=1 \
    critic.optim.lr=1e-5 \
    trainer.max_critic_ckpt_to_keep=2 \
    trainer.experiment_name=ppo \
    "$@"
