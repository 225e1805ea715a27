"""Truncated sampling: the ids that the engine kept, and the update over them against a plain loop."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support import replay
from support.batches import assert_equal, random_batch, whole
from support.engines import generate, make_requests, native_engine, tokens_of
from support.models import tiny
from support.runs import column, toy_settings, train
from support.workers import start_actor
from verl_like.config import load_config
from verl_like.config.load import load_part
from verl_like.errors import InputError
from verl_like.extras import kept_ids_of
from verl_like.models.heads import LogitRule
from verl_like.planning.plan import Limits
from verl_like.rollout.engine import Sampling
from verl_like.rollout.native.sampler import Sampler
from verl_like.trainer.replay_check import check_engine_reports

CUTS = [Sampling(0.7, top_k=5), Sampling(0.2, top_k=1000, top_p=0.8), Sampling(0.5, top_k=40, min_p=0.3)]


def rollout_of(**settings):
    rollout = {"keep_sampling_mask": True} | settings
    return load_config({"actor_rollout_ref": {"model.path": "model", "rollout": rollout}}).rollout


@pytest.mark.parametrize(("family", "sequence_parallel", "fewest"), [("qwen2", 1, 0), ("gemma2", 2, 1)])
def test_kept_ids_give_the_plain_gradient(pool, family, sequence_parallel, fewest):
    batch = replay.with_random_kept_ids(random_batch(), fewest)
    nearby = -1.5 + 0.3 * torch.randn(batch.num_tokens)
    batch = whole(batch.with_tokens(old_log_probs=nearby, ref_log_probs=nearby))
    outputs, gradients = replay.plain_update(tiny(family), batch, temperature=0.7)
    actor = start_actor(
        pool(2), tiny(family), temperature=0.7, sequence_parallel=sequence_parallel, training=Limits(24)
    )
    assert_equal(actor.log_probs(batch).tokens, outputs)
    assert_equal(actor.backward(batch).tokens, outputs)
    assert_equal(actor.gradients()[0], gradients)


def test_the_native_engine_reports_what_it_kept_and_draws_the_same():
    engine = native_engine(round_steps=4)
    silent = [replace(request, sampling=CUTS[request.id % 3]) for request in make_requests([1, 9], 3, 14)]
    requests = [replace(request, sampling=replay.reporting(request.sampling, routes=False)) for request in silent]
    completions = replay.drawn_with_pauses(engine, requests, steps=2)
    assert tokens_of(completions) == tokens_of(generate(engine, silent))
    replay.assert_kept_ids_explain_the_log_probs(tiny(), requests, completions)


def test_ids_that_tie_with_the_last_of_top_k_are_reported():
    sampler = Sampler(LogitRule(6), compile=False)
    rows = {"temperature": torch.ones(1), "top_k": torch.tensor([2])}
    cut = sampler.cut(torch.tensor([[1.0, 3, 1, 0, 1, 0]]), rows, most_k=2, uses_top_p=False)
    kept = sampler.kept(cut, replay.reporting(Sampling(top_k=2)).kept_width)
    (ids,) = replay.kept_lists(kept_ids_of(np.array([4]), kept.numpy()))
    assert (ids[0], sorted(ids)) == (4, [0, 1, 2, 4])


def test_engine_trainer_and_reference_describe_one_distribution(pool, tmp_path):
    changes = {
        "A.model.path": str(tiny("llama")),
        "A.rollout": {"keep_sampling_mask": True, "top_p": 0.5, "temperature": 0.6, "calculate_log_probs": True},
        "A.actor.use_kl_loss": True,
        "algorithm.rollout_correction.rollout_is": "token",
    }
    steps = train(pool(2), toy_settings(tmp_path, changes))
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < 1e-5
    assert column(steps, "training/rollout_log_probs_truncated") == [0, 0]
    assert steps[1]["actor/kl_loss"] < 1e-8 < steps[2]["actor/kl_loss"]


def test_top_k_bounds_the_kept_ids(messages):
    sampling = Sampling.of(rollout_of(top_p=0.9))
    assert sampling.top_k == 128
    assert "top_k=128 applies" in messages.text
    assert sampling.with_parameters({"top_k": -1}) == sampling
    assert sampling.with_parameters({"temperature": 0}).kept_width == 0
    with pytest.raises(InputError, match="at most 1024"):
        sampling.with_parameters({"top_k": 2000})
    with pytest.raises(InputError, match="top_k can be at most 1024, not 2000"):
        rollout_of(top_k=2000)


def test_the_mask_says_where_it_has_no_effect(messages):
    assert Sampling.of(rollout_of()).kept_width == 0
    assert "No effect: actor_rollout_ref.rollout.keep_sampling_mask" in messages.text


def test_an_engine_that_cannot_report_is_refused():
    config = load_part({"actor_rollout_ref.rollout.keep_sampling_mask": True})
    with pytest.raises(InputError, match="SGLang does not report"):
        check_engine_reports(config, "sglang")
    with pytest.raises(InputError, match="the transformers engine does not report"):
        check_engine_reports(load_part({"actor_rollout_ref.actor.router_replay.mode": "R3"}), "transformers")
