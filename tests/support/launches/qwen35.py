"""The Qwen3.5 launches train a hybrid on rows with images."""

from support.hybrids import tiny_qwen
from support.runs import column


def changes(config, folder, cleanups):
    has_experts = "A3B" in config.actor_rollout_ref.model.path
    return [f"actor_rollout_ref.model.path={tiny_qwen('qwen3_5_moe' if has_experts else 'qwen3_5')}"]


def check(steps):
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < 0.02
    assert min(column(steps, "actor/grad_norm")) > 0
