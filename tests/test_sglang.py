"""The real SGLang behind the engine interface. The tests of one setup share a server."""

import contextlib
import http.client
from dataclasses import replace

import psutil
import pytest

from support import engines
from support.engines import generate, log_prob_gaps, make_requests, resumed, tokens_of
from support.marks import slow_except
from support.models import EOS, STOP, VOCABULARY, tiny
from support.sglang import start_sglang
from support.workers import inside, start_actor
from verl_like.errors import WorkerError
from verl_like.rollout.engine import Sampling
from verl_like.rollout.sglang import weights

# The family, the ranks, and the plan.
SETUPS = {
    "one rank": ("qwen2", 1, {}),
    "tensor parallelism": ("llama", 2, {"tensor_parallel": 2}),
    "experts and a small cache": ("qwen3_moe", 1, {"cache_tokens": 600}),
}


class Setup:
    def __init__(self, ranks, family, plan):
        self.ranks = ranks
        self.family = family
        self.model = tiny(family)
        self.actor = start_actor(ranks, self.model)
        self.rollout = start_sglang(ranks, **plan)

    def with_engine(self, function):
        """Its result on the first rank."""
        self.rollout.sync()
        return inside(self.ranks, lambda rank: function(rank.roles["rollout"].engine))[0]


@pytest.fixture(scope="module", params=slow_except(SETUPS, "one rank"))
def running(request, shared_pools):
    family, ranks, plan = SETUPS[request.param]
    with shared_pools(ranks).borrowed() as pool:
        yield Setup(pool, family, plan)


@pytest.fixture
def setup(cluster, running):
    running.actor.become(running.model)
    return running


def test_greedy_output_equals_transformers(setup):
    requests = [replace(request, log_probs=request.id % 2 == 0) for request in make_requests((1, 17, 120))]
    assert tokens_of(generate(setup.rollout, requests)) == engines.transformers_greedy(setup.model, requests)


def test_log_probs_follow_the_trainer_over_three_updates(setup):
    def use_small_buckets(rank):
        weights.BUCKET_BYTES = 1

    inside(setup.ranks, use_small_buckets)
    requests = make_requests([200, 5], 2, 6, Sampling(0.5))
    for seed in (1, 2, 1):
        inside(setup.ranks, lambda rank, seed=seed: seed == 2 and rank.roles["rollout"].offload())
        setup.actor.become(tiny(setup.family, seed))
        ended = generate(setup.rollout, requests)
        assert log_prob_gaps(tiny(setup.family, seed), requests, ended).max() < 1e-4
        assert log_prob_gaps(setup.model, requests, ended).mean() > 0.1


def test_log_probs_are_those_after_truncation_in_a_mixed_batch(setup):
    samplings = [*engines.TRUNCATIONS, Sampling(0.7, top_k=30, top_p=0.9, min_p=0.3)]
    requests = make_requests([9], len(samplings), 12)
    requests = [replace(request, sampling=sampling) for request, sampling in zip(requests, samplings, strict=True)]
    engines.assert_log_probs_are_right(setup.model, requests, generate(setup.rollout, requests))


@pytest.mark.slow
def test_draws_follow_the_distribution(setup):
    engines.assert_samples_exactly(setup.rollout, setup.model, engines.TRUNCATIONS[-1], 300)


def test_responses_end_on_our_stop_ids_only_and_hold_no_spare_id(setup):
    ended = generate(setup.rollout, make_requests([4], 16, 40, Sampling(2.0)))
    assert all((each.token_ids[-1] in (EOS, STOP)) == (each.finish_reason == "stop") for each in ended)
    assert {len(each.token_ids) for each in ended if each.finish_reason == "length"} == {40}
    assert max(map(max, tokens_of(ended))) < VOCABULARY


@pytest.mark.slow
def test_a_response_goes_on_after_an_end_of_text_that_it_ignores(setup):
    requests = make_requests([4], 24, 100, Sampling(2.0, ignore_eos=True, stop_token_ids=(9,)))
    ended = generate(setup.rollout, requests)
    assert any(EOS in each.token_ids[:-1] for each in ended)
    assert all(each.token_ids[-1] == 9 or len(each.token_ids) == 100 for each in ended)
    assert log_prob_gaps(setup.model, requests, ended).max() < 1e-4


def test_a_stop_string_ends_a_response_where_it_is_completed(setup):
    tokenizer = engines.Tokenizer(setup.model)
    requests = make_requests([9, 20], 1, 40, Sampling(0.0, ignore_eos=True))
    stopping = []
    expected = []
    for request, tokens in zip(requests, tokens_of(generate(setup.rollout, requests)), strict=True):
        letter = next(text for token in tokens if (text := tokenizer.decode([token])).isascii() and text)
        stopping.append(replace(request, sampling=replace(request.sampling, stop=(letter,))))
        expected.append(engines.plainly_stopped(tokenizer, tokens, (letter,)))
    assert [(each.token_ids.tolist(), each.finish_reason) for each in generate(setup.rollout, stopping)] == expected


def test_a_response_reaches_the_length_limit(setup):
    (ended,) = generate(setup.rollout, make_requests([511], 1, 10, Sampling(ignore_eos=True)))
    assert (len(ended.token_ids), ended.finish_reason) == (1, "length")


def test_a_pause_keeps_the_tokens_and_an_abort_gives_none(setup):
    requests = make_requests([9, 20], 2, 480, Sampling(ignore_eos=True))

    def abort_and_pause(engine):
        engine.add(requests)
        engine.abort([0])  # it may overtake the request
        while engine._rank.from_first(1 in engine.waiting(), engine._plan.tensor_parallel):
            engine.step()
        return engine.pause(), engine.busy

    paused, busy = setup.with_engine(abort_and_pause)
    assert not busy
    assert [(each.id, each.finish_reason) for each in paused] == [(1, "abort"), (2, "abort"), (3, "abort")]
    assert len(paused[0].token_ids) > 0
    engines.assert_log_probs_are_right(setup.model, requests[1:], paused)

    rest = [replace(each, max_tokens=len(each.drawn_ids) + 5) for each in resumed(requests[1:], paused)]
    ended = generate(setup.rollout, rest)
    assert [len(each.token_ids) for each in ended] == [5, 5, 5]
    engines.assert_log_probs_are_right(setup.model, rest, ended)


def test_the_server_listens_on_loopback_and_wants_its_key(setup):
    pid, port = setup.with_engine(lambda engine: engine.server and (engine.server.process.pid, engine.server.port))
    server = psutil.Process(pid)
    sockets = [each for process in [server, *server.children(True)] for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/flush_cache")
        assert connection.getresponse().status == 401


def test_the_server_ends_with_its_worker_and_its_death_is_an_error(setup):
    """This comes last, because it ends the server. A worker's death closes the same pipe."""

    def close_the_pipe(engine):
        if not engine.server:
            return None
        server = psutil.Process(engine.server.process.pid)
        processes = [server, *server.children(True)]
        engine.server.process.stdin.close()
        _, alive = psutil.wait_procs(processes, 5)
        left = [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
        with pytest.raises(WorkerError, match="SGLang's server failed"):
            engine.server.post("/flush_cache")
        return len(processes) > 1, left, engine.server.folder.exists()

    assert setup.with_engine(close_the_pipe) == (True, [], False)
