#!/usr/bin/env bash
# GRPO teaches SmolLM2-135M-Instruct to answer sums briefly, in minutes on a CPU. Arguments are further overrides.
set -euo pipefail
task=$(dirname "$0")/../examples/addition.py
data=outputs/addition
python "$task" $data
exec python -m trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files=$data/train.jsonl \
    data.val_files=$data/test.jsonl \
    data.train_batch_size=4 \
    data.max_prompt_length=32 \
    data.max_response_length=12 \
    reward.custom_reward_function.path="$task" \
    actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
    actor_rollout_ref.actor.optim.lr=1e-5 \
    actor_rollout_ref.rollout.n=8 \
    trainer.n_gpus_per_node=1 \
    trainer.project_name=quickstart \
    trainer.experiment_name=addition \
    trainer.total_training_steps=30 \
    trainer.test_freq=10 \
    "$@"
