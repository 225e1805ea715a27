"""Plans for machines that are not there."""

import pytest

from verl_like.config import load_config
from verl_like.config.keys import expand
from verl_like.errors import InputError
from verl_like.planning.plan import GIB, Hardware, ModelShape
from verl_like.planning.planner import make_plan


def qwen(layers, hidden, intermediate, heads, kv_heads, tied):
    block = hidden * (2 * hidden + 2 * kv_heads * hidden // heads + 3 * intermediate)
    root = 152064 * hidden * (1 if tied else 2)
    return ModelShape(
        parameters=layers * block + root,
        block_parameters=block,
        root_parameters=root,
        active_parameters=layers * block,
        layers=layers,
        hidden=hidden,
        intermediate=intermediate,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=hidden // heads,
        vocabulary=151665,
        logits=152064,
        has_experts=False,
    )


SHAPES = {
    "1.5B": qwen(28, 1536, 8960, 12, 2, True),
    "7B": qwen(28, 3584, 18944, 28, 4, False),
    "32B": qwen(64, 5120, 27648, 40, 8, False),
    "72B": qwen(80, 8192, 29568, 64, 8, False),
}


def plan(model, gib=80, gpus=1, response=1024, host=2048, **changes):
    settings = {"A.model.path": model, "algorithm.adv_estimator": "grpo", "A.rollout.n": 8, "data.train_batch_size": 32}
    settings |= {"data.max_response_length": response} | changes
    hardware = Hardware("cuda", "H100", max(1, gpus // 8), min(gpus, 8), gib * GIB, host * GIB, True, True)
    config = load_config({expand(key)[0]: value for key, value in settings.items()})
    return make_plan(config, hardware, {"actor": SHAPES[model]}, 512 + response)


def test_with_room_nothing_is_recomputed_offloaded_or_put_to_sleep():
    planned = plan("1.5B", 140)
    actor = planned.models["actor"]
    assert actor.recomputed_layers == 0
    assert actor.keep_gathered
    assert not actor.offload_optimizer
    assert not planned.engine.sleep
    assert not [note for note in planned.notes if note.startswith("Slow")]


@pytest.mark.parametrize("gib", [40, 60, 80, 140])
@pytest.mark.parametrize(
    ("model", "gpus", "response"), [("1.5B", 1, 1024), ("1.5B", 1, 32256), ("7B", 8, 8192), ("32B", 64, 8192)]
)
def test_a_plan_fits_and_holds_the_longest_sequence(model, gpus, response, gib):
    planned = plan(model, gib, gpus, response, **{"A.rollout.tensor_model_parallel_size": 8 if model == "32B" else 1})
    shape = SHAPES[model]
    actor = planned.models["actor"]
    engine = planned.engine
    longest = 512 + response

    # What the plan's choices must hold at the least, counted here without the planner's estimates.
    masters = 4 * shape.parameters / actor.shard_size
    gradients = masters
    moments = 2 * masters
    engine_weights = 2 * shape.parameters / engine.tensor_parallel
    keys_and_values = 2 * 2 * shape.layers * shape.kv_heads * shape.head_dim / engine.tensor_parallel
    assert engine.cache_bytes >= longest * keys_and_values

    generating = engine_weights + engine.cache_bytes
    if not actor.offload_weights:
        generating += masters
    if not actor.offload_optimizer:
        generating += moments
    assert generating < gib * GIB

    # In bfloat16, a block keeps its input, and unless it is recomputed also the MLP's two projections.
    kept_layers = shape.layers - actor.recomputed_layers
    per_token = 2 * (shape.layers * shape.hidden + kept_layers * 2 * shape.intermediate)
    updating = masters + gradients + moments + per_token * max(actor.training.tokens, longest)
    if actor.keep_gathered:
        updating += 2 * shape.parameters
    if not engine.sleep:
        updating += engine_weights + engine.cache_bytes
    assert updating < gib * GIB


def test_what_cannot_fit_is_refused_with_the_numbers():
    with pytest.raises(InputError, match=r"does not fit: .* needs \d+\.\d GiB per device.* of 80.0 GiB"):
        plan("7B")
    with pytest.raises(InputError, match=r"needs \d+ GiB of host memory per node, and there are 64"):
        plan("7B", host=64, **{"A.actor.fsdp_config.offload_policy": True})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("A.model.enable_gradient_checkpointing", True),
        ("A.actor.fsdp_config.optimizer_offload", True),
        ("A.actor.ppo_micro_batch_size_per_gpu", 1),
        ("A.rollout.enforce_eager", True),
    ],
)
def test_a_costly_setting_is_obeyed_and_gets_one_line(key, value):
    planned = plan("1.5B", 140, **{key: value})
    assert len([note for note in planned.notes if note.startswith("Slow")]) == 1
    free = plan("1.5B", 140)
    assert (planned.models, planned.engine) != (free.models, free.engine)
