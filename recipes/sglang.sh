#!/usr/bin/env bash
# GRPO on GSM8K, with SGLang as the engine. Arguments are further overrides.
# SGLANG_PYTHON is the Python of an environment that has SGLang; see docs/sglang.md.
exec "$(dirname "$0")/grpo.sh" \
    actor_rollout_ref.rollout.name=sglang \
    actor_rollout_ref.rollout.sglang_python="${SGLANG_PYTHON:-.venv-sglang/bin/python}" \
    trainer.experiment_name=sglang \
    "$@"
