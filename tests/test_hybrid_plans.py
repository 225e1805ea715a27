"""Plans for models with recurrent states."""

import pytest
import transformers

from verl_like.config import load_config
from verl_like.config.keys import expand
from verl_like.errors import InputError
from verl_like.models.source import ModelSource
from verl_like.planning.plan import GIB, Hardware
from verl_like.planning.planner import make_plan

SIZES = {
    "2B": {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "27B": {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    found = {}
    for name, sizes in SIZES.items():
        folder = tmp_path_factory.mktemp(name)
        transformers.AutoConfig.for_model("qwen3_5_text", **sizes).save_pretrained(folder)
        found[name] = ModelSource(str(folder)).shape(248320)
    return found


def plan(shape, gpus, gib, **changes):
    settings = {"A.model.path": "model", "algorithm.adv_estimator": "grpo", "A.rollout.n": 8}
    settings |= {"data.train_batch_size": 32 * gpus, "data.max_response_length": 2048} | changes
    config = load_config({expand(key)[0]: value for key, value in settings.items()})
    return make_plan(
        config, Hardware("cuda", "H100", 1, gpus, gib * GIB, 2048 * GIB, True, True), {"actor": shape}, 2560
    )


def test_the_cache_holds_each_rows_states_and_only_the_attention_layers_keys(shapes):
    engine = plan(shapes["2B"], 1, 140).engine
    of_a_row = 18 * 4 * (16 * 128 * 128 + 4 * 6144)
    of_a_token = 6 * 2 * 2 * 256 * 2
    assert (engine.name, engine.graphs, engine.max_requests) == ("native", True, 256)
    assert engine.cache_bytes == (256 + 2) * of_a_row + engine.cache_tokens * of_a_token


def test_memory_limits_the_rows(shapes):
    planned = plan(shapes["27B"], 8, 80, **{"A.rollout.name": "native", "A.actor.fsdp_config.offload_policy": True})
    assert 16 < planned.engine.max_requests < 128
    assert planned.engine.responses_in_flight >= planned.engine.max_requests - 4
    assert max(planned.peaks.values()) < 80 * GIB


def test_what_vllm_cannot_do_with_states_is_said(shapes):
    planned = plan(shapes["2B"], 1, 140, **{"A.rollout.name": "vllm"})
    assert any("No effect" in note and "enable_prefix_caching" in note for note in planned.notes)
    planned = plan(shapes["2B"], 1, 140, **{"A.rollout.name": "vllm", "A.rollout.dtype": "float32"})
    assert planned.engine.name == "native"
    assert any("rollout.dtype=bfloat16" in note for note in planned.notes)


def test_ulysses_must_divide_the_heads(shapes):
    with pytest.raises(InputError, match="heads of the delta rule"):
        plan(shapes["2B"], 6, 140, **{"A.actor.ulysses_sequence_parallel_size": 3})
