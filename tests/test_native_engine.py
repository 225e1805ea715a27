"""The native engine against transformers, and its sampler against the exact distribution."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from support import engines
from support.engines import TRUNCATIONS, generate, log_prob_gaps, make_requests, native_engine, tokens_of
from support.models import EOS, FAMILIES, STOP, VOCABULARY, tiny
from verl_like.models.heads import LogitRule
from verl_like.models.plain import plain_model
from verl_like.rollout.engine import Request, Sampling
from verl_like.rollout.native.bundles import find_bundles, saved_pages
from verl_like.rollout.native.sampler import Sampler

TIGHT = {"max_length": 64, "cache_tokens": 1, "max_requests": 4, "prefill_tokens": 16}


@pytest.mark.parametrize("plan", [{}, TIGHT | {"round_steps": 5}], ids=["roomy", "tight"])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_equals_transformers(family, plan):
    requests = make_requests()
    ended = generate(native_engine(family, **plan), requests)
    assert tokens_of(ended) == engines.transformers_greedy(tiny(family), requests)
    assert log_prob_gaps(tiny(family), requests, ended).max() < 1e-5


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))])
def test_draws_do_not_depend_on_batching_or_on_the_cache(seed):
    draw = np.random.default_rng(seed)
    requests = make_requests(draw.integers(1, 50, 6).tolist(), 3, 60, Sampling(0.9), seed)
    expected = tokens_of(generate(native_engine(max_length=100), requests))
    plan = {
        "cache_tokens": draw.integers(400),
        "max_requests": draw.integers(2, 12),
        "round_steps": draw.integers(1, 20),
    }
    engine = native_engine(max_length=100, prefill_tokens=40, **{name: int(value) for name, value in plan.items()})
    assert tokens_of(generate(engine, requests)) == expected
    assert engine.scheduler._pages.available == engine.scheduler.page_count - 1


def test_a_batch_that_outgrows_the_cache_is_slowed_and_not_cut():
    engine = native_engine(max_length=128, cache_tokens=200)
    requests = make_requests((3, 5), 3, 100, Sampling(ignore_eos=True))
    ended = generate(engine, requests)
    assert engine.scheduler.preemptions > 0
    assert [(len(c.token_ids), c.finish_reason) for c in ended] == [(100, "length")] * 6
    assert log_prob_gaps(tiny(), requests, ended).max() < 1e-5


def test_a_group_prefills_and_stores_its_prompt_once():
    scheduler = native_engine().scheduler
    scheduler.add(make_requests([165], 8))
    assert [len(prefix.ids) for prefix in scheduler.admit().prefills] == [164]
    assert scheduler.page_count - 1 - scheduler._pages.available == 10 + 8


def test_a_groups_rows_form_bundles_that_share_the_full_pages_of_their_prompt():
    scheduler = native_engine().scheduler
    groups = [(40, 11), (40, 1), (10, 2), (70, 9)]  # prompt tokens, and responses
    prompts = [
        np.full(length, 8 + index, np.int32) for index, (length, count) in enumerate(groups) for _ in range(count)
    ]
    scheduler.add([Request(index, prompt, 5, Sampling(), index) for index, prompt in enumerate(prompts)])
    scheduler.admit()
    members, shared_pages = find_bundles(scheduler.next_round().table)
    assert members.tolist() == [[0, 8], [8, 3], [14, 8]]
    assert shared_pages.tolist() == [2] * 11 + [0] * 3 + [4] * 8 + [0]
    assert saved_pages(members, shared_pages) == 7 * 2 + 2 * 2 + 7 * 4


def test_responses_end_on_any_stop_id_and_keep_it():
    ended = generate(native_engine(round_steps=7), make_requests([4], 64, 150, Sampling()))
    assert {c.token_ids[-1] for c in ended if c.finish_reason == "stop"} == {EOS, STOP}
    assert {len(c.token_ids) for c in ended if c.finish_reason == "length"} == {150}
    assert not any({EOS, STOP} & set(tokens[:-1]) for tokens in tokens_of(ended))
    assert max(map(max, tokens_of(ended))) < VOCABULARY


def test_requests_can_be_added_and_aborted_while_others_run():
    requests = make_requests(sampling=Sampling(ignore_eos=True))
    expected, engine = tokens_of(generate(native_engine(), requests)), native_engine(max_requests=4)
    engine.add(requests[:6])
    assert engine.step() == []
    engine.abort({1, 5})
    engine.add(requests[6:])
    ended = {c.id: c.token_ids.tolist() for _ in range(200) for c in engine.step()}
    assert ended == {i: tokens for i, tokens in enumerate(expected) if i not in (1, 5)}


def test_sleep_frees_the_memory_and_needs_new_weights():
    engine, requests = native_engine(), make_requests()
    engine.sleep()
    assert all(t.untyped_storage().nbytes() == 0 for t in (*engine._model.caches, *engine._model.parameters.values()))
    engine.wake()
    with pytest.raises(RuntimeError, match="no weights"):
        engine.add(requests)
    other = tiny(seed=1)
    with pytest.raises(RuntimeError, match="no weights for 1 parameters"):
        engine.load_weights(list(plain_model(other).named_parameters())[1:])
    engine.load_weights(plain_model(other).named_parameters())
    assert tokens_of(generate(engine, requests)) == engines.transformers_greedy(other, requests)


def test_a_prompt_that_fills_the_context_is_refused():
    with pytest.raises(ValueError, match="no room"):
        native_engine(max_length=8).add([Request(0, np.arange(8, dtype=np.int32), 4)])


@pytest.mark.parametrize("sampling", TRUNCATIONS)
def test_sampled_frequencies_follow_the_exact_distribution(sampling):
    engines.assert_samples_exactly(native_engine(max_requests=1024, max_length=32), tiny(), sampling, 4000)


def sample(logits, sampling, seeds, positions, vocabulary=None):
    rows = {name: torch.full((len(seeds),), getattr(sampling, name)) for name in ("temperature", "top_k", "top_p")}
    sampler = Sampler(LogitRule(vocabulary or len(logits)), compile=False)
    cut = sampler.cut(logits.expand(len(seeds), -1), rows, sampling.top_k, sampling.top_p < 1)
    found = sampler.draw(cut, rows | {"seed": seeds, "length": positions})
    return [tensor.numpy() for tensor in found]


def test_one_seed_draws_independently_at_each_position():
    logits, count = torch.randn(300, generator=torch.Generator().manual_seed(0)), 20000
    found = sample(logits, Sampling(), torch.full((count,), 12345), torch.arange(count))
    engines.assert_follows(*found, engines.exact_distribution(logits, Sampling()))


@pytest.mark.parametrize(
    ("sampling", "expected"), [(Sampling(0.5), -0.143), (Sampling(0.5, 2), -0.127), (Sampling(0.0), -0.408)]
)
def test_log_probs_are_those_of_the_sampled_distribution(sampling, expected):
    logits = torch.tensor([2.0, 1.0, 0.0, 50.0])  # the last id is spare
    tokens, log_probs = sample(logits, sampling, torch.arange(50), torch.zeros(50, dtype=torch.int64), vocabulary=3)
    assert tokens.max() < 3
    assert log_probs[tokens == 0] == pytest.approx(expected, abs=1e-3)


def test_the_triton_kernels_equal_their_plain_twins_when_interpreted():
    pytest.importorskip("triton")
    program = """
import os
os.environ['TRITON_INTERPRET'] = '1'
from support.kernels import *
check_split_kv('cpu')
check_bundles('cpu')
check_gate_product('cpu')
check_fused_draw('cpu')
check_sliced_product('cpu')
check_head_kernels('cpu')
check_tiled_attention('cpu')
from support.delta_kernels import check_convolution, check_step
check_convolution('cpu')
check_step('cpu')
for family in ('qwen2', 'qwen3'):
    check_training_block('cpu', family)
from verl_like.rollout.native import fused_blocks, kernels
fused_blocks.project = kernels.projection.sliced_product
for family in FUSED_FAMILIES:
    check_fused_blocks('cpu', family)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
