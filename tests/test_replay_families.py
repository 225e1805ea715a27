"""Each family of mixtures replays the routes of each engine that reports them."""

import pytest

from support.families import ROWS
from support.family_runs import pool_for
from support.runs import toy_settings, train

MIXTURES = [
    pytest.param(row, engine, id=f"{row.id}-{engine}")
    for row in ROWS
    for engine in row.engines
    if "experts" in row.features and row.id != "llama4"
    if engine == "native" or (engine == "vllm" and not row.vllm_needs_bfloat16)
]


@pytest.mark.slow
@pytest.mark.parametrize(("row", "engine"), MIXTURES)
def test_the_engines_routes_are_the_trainers_own(pool, tmp_path, row, engine):
    """Both compute in float32, so a route in the wrong layer or position would show."""
    changes = {
        "A.model.path": str(row.folder()),
        "A.actor.router_replay.mode": "R3",
        "A.actor.entropy_coeff": 0.01,
        "A.rollout": {"name": engine, "calculate_log_probs": True},
        "trainer.total_training_steps": 1,
    }
    metrics = train(pool_for(pool, row.folder(), engine), toy_settings(tmp_path, changes))[1]
    assert metrics["actor/routes/given"] > 100
    assert metrics["actor/routes/differ_unaided"] < 0.01
    assert metrics["actor/routes/differ_as_used"] == 0
    assert metrics["training/rollout_probs_diff_max"] < 1e-4
