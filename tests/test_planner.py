"""Plans for machines that are not there."""

import pytest

from verl_like.config import load_config
from verl_like.config.keys import expand
from verl_like.errors import InputError
from verl_like.planning.describe import describe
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


def separate(nodes=1, per_node=None, tensor_parallel=1):
    return {
        "trainer.v1.trainer_mode": "separate_async",
        "A.rollout.nnodes": nodes,
        "A.rollout.n_gpus_per_node": per_node,
        "A.rollout.tensor_model_parallel_size": tensor_parallel,
    }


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


@pytest.mark.parametrize("gib", [80, 140, 180])
@pytest.mark.parametrize(
    ("model", "gpus", "engine_nodes", "tensor_parallel"), [("7B", 8, 1, 1), ("32B", 16, 6, 2), ("72B", 64, 64, 4)]
)
def test_an_engine_in_its_own_pool_fills_its_devices_and_leaves_the_trainer_alone(
    model, gpus, engine_nodes, tensor_parallel, gib
):
    large_batch = {"data.train_batch_size": 2048}
    planned = plan(model, gib, gpus, 16384, **large_batch, **separate(engine_nodes, 8, tensor_parallel))
    shape = SHAPES[model]
    engine = planned.engine
    assert planned.hardware.ranks == gpus
    assert planned.engine_ranks == 8 * engine_nodes
    assert engine.tensor_parallel == tensor_parallel
    assert not engine.sleep
    weights_and_cache = 2 * shape.parameters / tensor_parallel + engine.cache_bytes
    assert 0.8 * gib * GIB < weights_and_cache < 0.95 * gib * GIB

    config = load_config({"actor_rollout_ref.model.path": model, "algorithm.adv_estimator": "grpo"})
    without_an_engine = make_plan(config, planned.hardware, {"actor": shape}, 512 + 16384, generates=False)
    assert planned.models == without_an_engine.models
    assert planned.models["actor"].shard_size == gpus


def test_tensor_parallelism_divides_the_pool_that_generates():
    planned = plan("7B", gpus=2, **separate(per_node=8, tensor_parallel=4))
    assert planned.engine.tensor_parallel == 4
    planned = plan("7B", gpus=8, **separate(per_node=2, tensor_parallel=4))
    assert planned.engine.tensor_parallel == 2
    assert "tensor_model_parallel_size=4 does not divide 2 device(s); using 2." in planned.notes[0]


def test_the_printed_plan_shows_both_pools():
    text = "\n".join(
        describe(plan("7B", gpus=4, **separate(3, tensor_parallel=2), **{"A.rollout.free_cache_engine": True}))
    )
    assert "1 node(s) x 4 H100 (80.0 GiB each) to train, and 3 node(s) x 4 H100 (80.0 GiB each) to generate" in text
    assert "as 6 engine(s)" in text
    assert "on devices of its own" in text
    assert "No effect: actor_rollout_ref.rollout.free_cache_engine" in text


def test_an_engine_that_does_not_fit_its_own_pool_is_refused():
    with pytest.raises(InputError, match=r"generation needs 1\d\d\.\d GiB.*tensor_model_parallel_size.*rollout.nnodes"):
        plan("72B", gpus=64, **separate())


def test_two_pools_on_a_cpu_share_the_memory_of_one_machine():
    settings = {"A.model.path": "1.5B", "algorithm.adv_estimator": "grpo"} | separate(per_node=3)
    config = load_config({expand(key)[0]: value for key, value in settings.items()})
    hardware = Hardware("cpu", "CPU", 1, 1, 256 * GIB, 256 * GIB, False, False)
    planned = make_plan(config, hardware, {"actor": SHAPES["1.5B"]}, 1024)
    assert planned.hardware.device_bytes + 3 * planned.engine_pool.device_bytes <= 256 * GIB


@pytest.mark.parametrize("mode", [{}, {"trainer.v1.trainer_mode": "colocate_async"}, separate()])
@pytest.mark.parametrize(("model", "gib", "response"), [("1.5B", 24, 256), ("1.5B", 140, 1024), ("7B", 80, 16384)])
def test_the_responses_in_flight_fit_the_rows_and_the_cache_and_fill_one_of_them(mode, model, gib, response):
    planned = plan(model, gib, 8, response, **{"data.train_batch_size": 256}, **mode)
    engine = planned.engine
    assert planned.engine_ranks == 8
    assert engine.responses_in_flight <= engine.max_requests
    tokens = engine.responses_in_flight * (512 / 8 + response / 2)  # eight responses share a prompt
    assert tokens <= engine.cache_tokens
    assert engine.responses_in_flight == engine.max_requests or tokens > 0.7 * engine.cache_tokens


def test_an_asynchronous_engine_gets_rows_for_as_many_steps_as_may_overlap():
    asynchronous = {"trainer.v1.trainer_mode": "colocate_async"}
    assert plan("1.5B", 140).engine.responses_in_flight == 256
    bounded = plan("1.5B", 140, **asynchronous, **{"trainer.v1.sampler.max_off_policy_threshold": 4})
    assert bounded.engine.responses_in_flight == 4 * 256
    warmed = plan("1.5B", 140, **asynchronous, **{"trainer.v1.colocate_async.num_warmup_batches": 0.5})
    assert warmed.engine.responses_in_flight == 384
    unbounded = plan("1.5B", 140, **asynchronous, **{"trainer.v1.sampler.max_off_policy_threshold": None})
    assert unbounded.engine.responses_in_flight == 2048
    limited = plan("1.5B", 140, **asynchronous, **{"A.rollout.max_num_seqs": 10})
    assert limited.engine.responses_in_flight == 10
