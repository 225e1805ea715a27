#!/usr/bin/env bash
# GRPO teaches SmolVLM to count discs in drawn pictures. Needs the `vision` extra. Arguments are further overrides.
set -euo pipefail
task=$(dirname "$0")/../examples/shapes.py
data=outputs/shapes
[ -e $data/test.jsonl ] || python "$task" $data

exec python -m trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files=$data/train.jsonl \
    data.val_files=$data/test.jsonl \
    data.train_batch_size=16 \
    data.max_prompt_length=1280 \
    data.max_response_length=8 \
    reward.custom_reward_function.path="$task" \
    actor_rollout_ref.model.path=HuggingFaceTB/SmolVLM-256M-Instruct \
    actor_rollout_ref.actor.freeze_vision_tower=true \
    actor_rollout_ref.actor.optim.lr=5e-6 \
    actor_rollout_ref.rollout.n=8 \
    trainer.project_name=shapes \
    trainer.experiment_name=grpo \
    trainer.total_epochs=2 \
    trainer.test_freq=8 \
    "$@"
