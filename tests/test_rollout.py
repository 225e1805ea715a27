"""Both engines behind the sharding manager, on real ranks."""

import contextlib
import os
from dataclasses import replace

import numpy as np
import psutil
import pytest

from support import engines
from support.engines import generate, log_prob_gaps, make_requests, paused_after, resumed, tokens_of
from support.marks import slow_except
from support.models import EOS, STOP, VOCABULARY, tiny
from support.workers import inside, start_actor, start_rollout
from verl_like.data.tokenizer import Tokenizer
from verl_like.rollout.engine import Sampling
from verl_like.rollout.vllm.arguments import kernel_arguments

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


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.7, top_k=30, top_p=0.9, min_p=0.3, repetition_penalty=1.5),
        Sampling(0.0, repetition_penalty=2.0),
    ],
    ids=["sampled", "greedy"],
)
def test_log_probs_follow_min_p_and_the_penalty_which_counts_tokens_drawn_earlier(setup, sampling):
    _, actor, rollout, family = setup
    actor.become(tiny(family))
    fresh = make_requests([3, 40], 2, 50, sampling)
    drawn_ids = np.arange(100, 130, dtype=np.int32)
    requests = [replace(request, drawn_ids=drawn_ids[: 30 * (request.id % 2)]) for request in fresh]
    engines.assert_log_probs_are_right(tiny(family), requests, generate(rollout, requests))


def test_responses_end_on_their_own_stop_strings_and_ids(setup):
    _, actor, rollout, family = setup
    actor.become(tiny(family))
    engines.assert_obeys_own_stops(rollout, tiny(family))


def test_a_stop_string_may_start_among_the_tokens_drawn_earlier(setup):
    _, actor, rollout, family = setup
    actor.become(tiny(family))
    tokenizer = Tokenizer(tiny(family))
    drawn_ids = np.array(tokenizer.encode(["</answer"], [True])[0], np.int32)
    fresh = make_requests([9], 16, 30, Sampling(ignore_eos=True))
    requests = [replace(request, drawn_ids=drawn_ids) for request in fresh]
    firsts = [tokenizer.decode(tokens[:1]) for tokens in tokens_of(generate(rollout, requests))]
    letter = next(text for text in firsts if text.isalpha())
    sampling = Sampling(ignore_eos=True, stop=("</answer" + letter,))
    ended = generate(rollout, [replace(request, sampling=sampling) for request in requests])
    expected = [(1, "stop") if first == letter else (22, "length") for first in firsts]
    assert [(len(completion.token_ids), completion.finish_reason) for completion in ended] == expected


def test_a_paused_response_goes_on_under_new_weights(setup):
    ranks, actor, rollout, family = setup
    requests = make_requests([150, 5], 2, 60, Sampling(0.8, ignore_eos=True))
    actor.become(tiny(family, 1))
    rollout.sync()
    paused, _ = inside(ranks, lambda rank: paused_after(2, rank.roles["rollout"].engine, requests))
    assert all(completion.finish_reason == "abort" and len(completion.token_ids) > 1 for completion in paused)
    engines.assert_log_probs_are_right(tiny(family, 1), requests, paused)

    actor.become(tiny(family, 2))
    rest = generate(rollout, resumed(requests, paused))
    assert [len(first.token_ids) + len(second.token_ids) for first, second in zip(paused, rest, strict=True)] == [
        60
    ] * 4
    engines.assert_log_probs_are_right(tiny(family, 2), resumed(requests, paused), rest)


def test_a_resumed_response_does_not_repeat_the_noise_of_its_start(setup):
    """At this temperature the noise all but decides the token, so the same noise would give the same token."""
    _, actor, rollout, family = setup
    actor.become(tiny(family))
    requests = make_requests([9], 64, 1, Sampling(2.0, ignore_eos=True))
    firsts = generate(rollout, requests)
    going_on = [replace(r, max_tokens=2, drawn_ids=first.token_ids) for r, first in zip(requests, firsts, strict=True)]
    seconds = generate(rollout, going_on)
    assert np.equal(tokens_of(firsts), tokens_of(seconds)).sum() < 8


def test_requests_that_wait_are_named_and_can_be_taken_away(setup):
    ranks, actor, rollout, family = setup
    actor.become(tiny(family))
    rollout.sync()
    requests = make_requests([1], 260, 40, Sampling(ignore_eos=True))  # the engine has 256 rows

    def look(rank):
        engine = rank.roles["rollout"].engine
        engine.add(requests)
        queues = [engine.waiting()]
        engine.step()
        queues.append(engine.waiting())
        engine.abort([257, 259])
        queues.append(engine.waiting())
        lengths = {completion.id: len(completion.log_probs) for completion in engine.pause()}
        return [*queues, engine.waiting()], lengths

    (queues, lengths), _ = inside(ranks, look)
    started = 260 - len(queues[1])
    assert started in (255, 256)  # vLLM's cache has blocks for one less
    left = [id for id in range(started, 260) if id not in (257, 259)]
    assert queues == [list(range(260)), list(range(started, 260)), left, []]
    assert lengths == dict.fromkeys(range(started), 1) | dict.fromkeys(left, 0)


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
