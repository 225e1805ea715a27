#!/usr/bin/env bash
# GRPO on GSM8K, where a larger model takes turns on the same GPUs and judges the reasoning (docs/judges.md).
# Arguments are further overrides. For a judge elsewhere:
#   recipes/judge.sh reward.reward_model.enable=false reward.judge.url=https://HOST/v1 reward.judge.model=NAME
exec "$(dirname "$0")/grpo.sh" \
    reward.custom_reward_function.path="$(dirname "$0")/../examples/judged_reward.py" \
    reward.reward_model.enable=true \
    reward.reward_model.model_path=Qwen/Qwen2.5-7B-Instruct \
    reward.max_concurrent=512 \
    trainer.experiment_name=judge \
    "$@"
