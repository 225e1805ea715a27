"""Both engines behind the sharding manager, on real ranks."""

import contextlib
import os
from dataclasses import replace

import psutil
import pytest

from support import engines
from support.engines import generate, log_prob_gaps, make_requests, tokens_of
from support.marks import slow_except
from support.models import EOS, STOP, VOCABULARY, tiny
from support.workers import inside, start_actor, start_rollout
from verl_like.rollout.engine import Sampling
from verl_like.rollout.vllm.engine import kernel_arguments

SETUPS = {
    "native": ("native", "qwen2", 1),
    "vllm": ("vllm", "qwen2", 1),
    "vllm with tensor parallelism": ("vllm", "llama", 2),
    "vllm with experts": ("vllm", "qwen3_moe", 1),
}


@pytest.fixture(scope="module")
def running(shared_pools):
    """One setup at a time."""
    with contextlib.ExitStack() as stack:
        current = {}

        def get(setup):
            if setup not in current:
                stack.close()
                current.clear()
                name, family, tensor_parallel = SETUPS[setup]
                kind = "experts" if "experts" in setup else tensor_parallel * (name == "vllm")
                ranks = stack.enter_context(shared_pools(2, kind).borrowed())
                actor = start_actor(ranks, tiny(family))
                current[setup] = (
                    ranks,
                    actor,
                    start_rollout(ranks, name=name, tensor_parallel=tensor_parallel, sleep=True),
                )
            return *current[setup], SETUPS[setup][1]

        yield get


@pytest.fixture(scope="module", params=slow_except(SETUPS, "native", "vllm"))
def name(request):
    return request.param


@pytest.fixture
def setup(request, cluster, running, name):
    if name != "native":
        request.getfixturevalue("needs_vllm")
    return running(name)


def mapped_files(rank):
    return [mapping.path for mapping in psutil.Process().memory_maps()]


def test_greedy_output_equals_transformers(setup):
    _, actor, rollout, family = setup
    actor.become(tiny(family))
    requests = [replace(request, log_probs=request.id % 2 == 0) for request in make_requests((1, 7, 17, 33, 120))]
    assert tokens_of(generate(rollout, requests)) == engines.transformers_greedy(tiny(family), requests)


def test_each_sync_replaces_all_weights_and_the_cache(setup):
    _, actor, rollout, family = setup
    requests = make_requests([300, 5], 2, 6, Sampling(0.5))  # several blocks of a prefix cache
    for seed in (1, 2, 1):
        actor.become(tiny(family, seed))
        ended = generate(rollout, requests)
        assert log_prob_gaps(tiny(family, seed), requests, ended).max() < 1e-4
        assert log_prob_gaps(tiny(family, 0), requests, ended).mean() > 0.1


def test_seeds_decide_the_samples_and_generation_defaults_do_not(setup):
    _, actor, rollout, family = setup
    actor.become(tiny(family))
    first, again, other = (
        tokens_of(generate(rollout, make_requests([9], 8, 16, Sampling(), seed))) for seed in (1, 1, 2)
    )
    assert first == again
    assert len({tuple(tokens) for tokens in first + other}) == 16


def test_responses_end_on_either_stop_id_and_hold_no_spare_id(setup):
    _, actor, rollout, family = setup
    actor.become(tiny(family))
    ended = generate(rollout, make_requests([4], 48, 60, Sampling(2.0)))
    assert {c.token_ids[-1] for c in ended if c.finish_reason == "stop"} == {EOS, STOP}
    assert {len(c.token_ids) for c in ended if c.finish_reason == "length"} == {60}
    assert max(map(max, tokens_of(ended))) < VOCABULARY


def test_log_probs_follow_top_k_and_top_p(setup):
    _, actor, rollout, family = setup
    actor.become(tiny(family))
    engines.assert_samples_exactly(rollout, tiny(family), engines.TRUNCATIONS[-1], 300)


@pytest.mark.slow
def test_vllm_holds_no_file_in_shared_memory_that_would_outlive_it(cluster, needs_vllm, running):
    ranks, *_ = running("vllm with tensor parallelism")
    for paths in inside(ranks, mapped_files):
        assert [path for path in paths if path.startswith("/dev/shm/") and os.path.exists(path)] == []


@pytest.mark.parametrize(("capability", "attention"), [(7, "TRITON_ATTN"), (8, None), (9, None), (10, "TRITON_ATTN")])
def test_vllm_gets_no_kernel_that_needs_nvcc(capability, attention):
    arguments = kernel_arguments(capability)
    assert arguments.get("attention_backend") == attention
    assert arguments["moe_backend"] == "triton"


def test_generating_while_asleep_is_refused(setup):
    ranks, *_ = setup
    requests = make_requests()

    def add_while_asleep(rank):
        rank.make_room()
        with pytest.raises(RuntimeError, match="asleep") as refused:
            rank.roles["rollout"].engine.add(requests)
        return refused.type

    assert inside(ranks, add_while_asleep) == [RuntimeError] * 2
