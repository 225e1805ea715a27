"""The Megatron launch replays the routes of vLLM in a mixture of experts."""

from support.models import tiny
from support.runs import column


def changes(config, folder, cleanups):
    return [f"actor_rollout_ref.model.path={tiny('qwen3_moe', moe_intermediate_size=64)}"]


def check(steps):
    assert min(column(steps, "actor/routes/given")) > 0
    assert column(steps, "actor/routes/differ_as_used") == [0, 0]
