#!/usr/bin/env bash
# GRPO (Shao et al., 2024) on GSM8K. The other recipes change this one. Arguments are further overrides.
# DATA is the folder with train.parquet and test.parquet; they are prepared if they are missing.
set -euo pipefail
data=${DATA:-outputs/gsm8k}
[ -e "$data/test.parquet" ] || python "$(dirname "$0")/../examples/gsm8k.py" "$data"

exec python -m trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files="$data/train.parquet" \
    data.val_files="$data/test.parquet" \
    data.train_batch_size=256 \
    data.max_prompt_length=512 \
    data.max_response_length=1024 \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct \
    actor_rollout_ref.actor.optim.lr=1e-6 \
    actor_rollout_ref.actor.use_kl_loss=true \
    actor_rollout_ref.rollout.n=5 \
    trainer.project_name=gsm8k \
    trainer.experiment_name=grpo \
    trainer.total_epochs=15 \
    trainer.test_freq=10 \
    trainer.save_freq=20 \
    trainer.max_actor_ckpt_to_keep=2 \
    "$@"
