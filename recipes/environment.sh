#!/usr/bin/env bash
# GRPO on a guessing game, with a reward for each turn. Needs the `agents` extra. Arguments are further overrides.
set -euo pipefail
game=$(dirname "$0")/../examples/agents/guessing.py
data=outputs/guessing
[ -e $data/games.jsonl ] || python "$game" $data

exec python -m trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files=$data/games.jsonl \
    data.val_files=$data/games.jsonl \
    data.train_batch_size=32 \
    data.max_prompt_length=256 \
    data.max_response_length=256 \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct \
    actor_rollout_ref.actor.optim.lr=1e-6 \
    actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.rollout.agent.environment="$game:Guessing" \
    actor_rollout_ref.rollout.agent.max_tokens_per_call=16 \
    trainer.project_name=guessing \
    trainer.experiment_name=grpo \
    trainer.total_epochs=50 \
    trainer.test_freq=10 \
    "$@"
