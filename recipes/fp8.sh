#!/usr/bin/env bash
# GRPO on GSM8K with 8-bit rollout, which turns truncated importance sampling on. Needs vLLM on a GPU.
# Arguments are further overrides.
exec "$(dirname "$0")/grpo.sh" \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.quantization=fp8 \
    trainer.experiment_name=fp8 \
    "$@"
