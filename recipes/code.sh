#!/usr/bin/env bash
# GRPO on MBPP. A solution scores 1 if it passes all of its tests, which run in the local sandbox (docs/code.md).
# Arguments are further overrides, such as reward.sandbox_fusion.url=... for a server.
set -euo pipefail
export DATA=${DATA:-outputs/mbpp}
[ -e "$DATA/test.parquet" ] || python "$(dirname "$0")/../examples/mbpp.py" "$DATA"

exec "$(dirname "$0")/grpo.sh" \
    reward.custom_reward_function.path=pkg://verl_like.rewards.scorers.code \
    reward.sandbox_fusion.all_or_nothing=true \
    reward.sandbox_fusion.run_timeout=3 \
    data.train_batch_size=64 \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-Coder-0.5B-Instruct \
    trainer.project_name=mbpp \
    trainer.experiment_name=code \
    "$@"
