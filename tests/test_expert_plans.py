"""Plans for large mixtures of experts, from their configs alone."""

import re

import pytest
import transformers

from support.models import write_tokenizer
from support.runs import toy_settings
from verl_like.config import load_config
from verl_like.errors import InputError
from verl_like.models.source import ModelSource
from verl_like.planning.memory import ModelMemory
from verl_like.planning.plan import GIB, Hardware, ModelPlan
from verl_like.planning.planner import make_plan
from verl_like.trainer.ppo_job import PpoJob
from verl_like.trainer.run import run

QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
SIZES = {
    "30B-A3B": {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "moe_intermediate_size": 768},
    "235B-A22B": {
        "hidden_size": 4096,
        "num_hidden_layers": 94,
        "num_attention_heads": 64,
        "moe_intermediate_size": 1536,
    },
}
SIZES["8 layers"] = SIZES["30B-A3B"] | {"num_hidden_layers": 8}
EXPERT_PARALLEL = "A.actor.fsdp_config.expert_parallel_size"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Without weights."""
    made = {name: tmp_path_factory.mktemp("model") for name in SIZES}
    for name, folder in made.items():
        transformers.Qwen3MoeConfig(**QWEN3, **SIZES[name]).save_pretrained(folder)
        write_tokenizer(folder)
    return made


@pytest.fixture(scope="module")
def shapes(folders):
    return {name: ModelSource(str(folder)).shape(QWEN3["vocab_size"]) for name, folder in folders.items()}


def settings(folder, changes):
    chosen = toy_settings(folder, {"data.max_response_length": 8192, "trainer.device": "cuda"} | changes)
    del chosen["actor_rollout_ref.rollout.name"], chosen["actor_rollout_ref.actor.fsdp_config.dtype"]
    return chosen


def plan(folder, shape, gpus, gib=80, changes=None):
    hardware = Hardware("cuda", "H100", max(1, gpus // 8), min(gpus, 8), gib * GIB, 1024 * GIB, True, True)
    config = load_config(settings(folder, {"data.train_batch_size": 256} | (changes or {})))
    return make_plan(config, hardware, {"actor": shape}, 9216)


@pytest.mark.parametrize(("name", "total", "active"), [("30B-A3B", 30.5e9, 3.35e9), ("235B-A22B", 235e9, 22.2e9)])
def test_the_shapes_have_the_published_sizes(shapes, name, total, active):
    shape = shapes[name]
    assert shape.parameters == pytest.approx(total, rel=0.01)
    assert shape.active_parameters + shape.root_parameters == pytest.approx(active, rel=0.01)


@pytest.mark.parametrize(("name", "nodes", "tensor_parallel"), [("30B-A3B", 1, 2), ("235B-A22B", 16, 8)])
def test_a_dry_run_plans_without_weights(folders, tmp_path, messages, name, nodes, tensor_parallel):
    changes = {
        "A.model.path": str(folders[name]),
        "A.actor.use_kl_loss": True,
        "trainer": {"dry_run": True, "device_memory_gb": 80, "nnodes": nodes, "n_gpus_per_node": 8},
    }
    assert run(load_config(settings(tmp_path, changes)), PpoJob) == 0
    assert f"Actor: sharded over {8 * nodes}, expert parallelism 8" in messages.text
    assert f"Rollout: vllm in bfloat16, tensor parallelism {tensor_parallel}" in messages.text
    peaks = re.search(r"Estimated peak GiB per device: (.*);", messages.text)[1]
    assert max(map(float, re.findall(r"[\d.]+", peaks))) < 75


def test_the_weight_sync_has_room_for_the_engine_the_shards_and_whole_layers(shapes, tmp_path):
    shape = shapes["235B-A22B"]
    planned = plan(tmp_path, shape, 128)
    engine = 2 * shape.parameters / planned.engine.tensor_parallel
    shards = 4 * shape.parameters / 128
    peak = planned.peaks.get("weight sync", planned.peaks["generation"])
    assert engine + shards + 2 * 2 * shape.block_parameters <= peak <= 75 * GIB


def test_a_tensor_parallel_size_that_is_raised_is_obeyed(shapes, tmp_path):
    with pytest.raises(InputError, match=r"does not fit.*tensor_model_parallel_size"):
        plan(tmp_path, shapes["235B-A22B"], 128, changes={"A.rollout.tensor_model_parallel_size": 4})


def test_one_gpu_compiles_a_small_mixture_and_decodes_it_in_graphs(shapes, tmp_path):
    planned = plan(tmp_path, shapes["8 layers"], 1, gib=140)
    assert planned.models["actor"].compile
    assert (planned.engine.name, planned.engine.graphs) == ("native", True)


def test_experts_are_not_divided_where_the_weights_stay_gathered(shapes, tmp_path):
    actor = plan(tmp_path, shapes["8 layers"], 8, gib=140).models["actor"]
    assert (actor.keep_gathered, actor.expert_parallel) == (True, 1)


@pytest.mark.parametrize(("gpus", "wanted", "used"), [(16, 1, 1), (16, 16, 16), (16, 6, 4), (24, 16, 8)])
def test_the_key_is_obeyed_as_far_as_it_divides(shapes, tmp_path, gpus, wanted, used):
    planned = plan(tmp_path, shapes["30B-A3B"], gpus, changes={EXPERT_PARALLEL: wanted})
    assert planned.models["actor"].expert_parallel == used
    assert any("must divide both 128 experts" in note for note in planned.notes) == (used != wanted)


def test_a_dense_model_says_that_the_key_has_no_effect(tmp_path):
    transformers.Qwen3Config(num_hidden_layers=2).save_pretrained(tmp_path)
    planned = plan(tmp_path, ModelSource(str(tmp_path)).shape(1000), 8, changes={EXPERT_PARALLEL: 8})
    assert planned.models["actor"].expert_parallel == 1
    assert any(note.startswith("No effect: expert_parallel_size") for note in planned.notes)


def test_more_ranks_than_experts_do_not_make_the_experts_shards_smaller(shapes):
    shape = shapes["235B-A22B"]
    weights = ModelMemory(shape, ModelPlan(shard_size=256), "cuda").weights
    assert weights == pytest.approx(4 * shape.parameters / 128, rel=0.02)
