#!/usr/bin/env bash
# On-policy distillation on GSM8K's prompts: the exact reverse KL to a larger model of the same family is the whole
# loss, and the reward is only reported. Arguments are further overrides. TEACHER is a folder or a hub id.
exec "$(dirname "$0")/grpo.sh" \
    distillation.enabled=true \
    distillation.teacher_models.teacher_model.model_path="${TEACHER:-Qwen/Qwen2.5-7B-Instruct}" \
    distillation.distillation_loss.loss_mode=reverse_kl \
    distillation.distillation_loss.use_task_rewards=false \
    actor_rollout_ref.actor.use_kl_loss=false \
    actor_rollout_ref.actor.optim.lr=1e-5 \
    actor_rollout_ref.rollout.n=1 \
    trainer.experiment_name=distillation \
    trainer.total_epochs=3 \
    "$@"
