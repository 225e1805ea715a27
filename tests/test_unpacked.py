"""Models that run one sequence at a time, and the engine that serves any model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.batches import assert_equal, plain_update, random_batch, relative_error, whole
from support.engines import (
    assert_log_probs_are_right,
    assert_obeys_own_stops,
    generate,
    make_requests,
    native_engine,
    paused_after,
    resumed,
    tokens_of,
)
from support.families import deepseek_v3, falcon, gpt_oss, mamba
from support.family_runs import assert_trains
from support.models import EOS, STOP, VOCABULARY, source, tiny
from support.runs import toy_settings
from support.workers import start_actor
from verl_like.config import load_config
from verl_like.errors import InputError
from verl_like.models.admission import admit, admitted_shape
from verl_like.models.plain import plain_model
from verl_like.models.source import ModelSource
from verl_like.planning.plan import GIB, EnginePlan, Hardware
from verl_like.planning.planner import make_plan
from verl_like.rollout import stock_engine
from verl_like.rollout.admission import with_engines
from verl_like.rollout.sampling import Sampling
from verl_like.rollout.stock_engine import StockEngine

GPUS = Hardware("cuda", "H100", 1, 2, 80 * GIB, 1000 * GIB, has_bfloat16=True, has_vllm=True)


def test_a_model_that_fails_the_check_gets_its_own_logits_and_eager_attention(pool):
    folder = tiny("doge")  # its mask depends on the values
    unpacked = admit(ModelSource(str(folder)))
    assert "log-probs differ" in unpacked.reason
    batch = whole(random_batch())
    outputs, _, gradients = plain_update(folder, batch, temperature=0.7)
    actor = start_actor(pool(2), folder, temperature=0.7, stock_attention=unpacked.attention)
    assert_equal(actor.backward(batch).tokens["log_probs"], outputs["log_probs"], 1e-4)
    assert relative_error(actor.gradients()[0], gradients) < 1e-4


def test_what_is_no_causal_decoder_is_refused():
    with pytest.raises(InputError, match="this bert model cannot be trained: it is no causal decoder"):
        admit(source("bert"))


def plan_for(tmp_path, folder, hardware=GPUS, changes=None, in_vllm=True):
    config = load_config(toy_settings(tmp_path, {"A.rollout.name": "hf"}))
    model = ModelSource(str(folder))
    shape = with_engines(config, model, admitted_shape(config, model, VOCABULARY))
    shape = replace(shape, traits=replace(shape.traits, in_vllm=in_vllm))
    config = load_config(toy_settings(tmp_path, {"A.rollout.name": "auto"} | (changes or {})))
    return make_plan(config, hardware, {"actor": shape}, 40)


def test_the_plan_says_what_it_costs_and_leaves_out_ulysses(tmp_path):
    plan = plan_for(tmp_path, mamba(), changes={"A.actor.ulysses_sequence_parallel_size": 2})
    actor = plan.models["actor"]
    assert (actor.sequence_parallel, actor.training.samples, actor.compile) == (1, 1, False)
    notes = "\n".join(plan.notes)
    assert "Slow path: the actor runs one sequence at a time" in notes
    assert "No effect: ulysses_sequence_parallel_size of the actor" in notes
    assert "as set" not in notes


@pytest.mark.parametrize(
    ("model", "hardware", "in_vllm", "engine", "reason"),
    [
        (gpt_oss, GPUS, True, "vllm", "no support for attention sinks"),
        (gpt_oss, replace(GPUS, device="cpu"), True, "vllm", "no support for attention sinks"),
        (gpt_oss, replace(GPUS, has_vllm=False), True, "transformers", "vLLM is not installed"),
        (falcon, GPUS, True, "vllm", "it runs only packed models"),
        (falcon, GPUS, False, "transformers", "vLLM lacks the family"),
    ],
)
def test_auto_takes_an_engine_that_serves_the_model(tmp_path, model, hardware, in_vllm, engine, reason):
    plan = plan_for(tmp_path, model(), hardware, in_vllm=in_vllm)
    assert plan.engine.name == engine
    assert any(note.startswith(f"Engine: {engine}") and reason in note for note in plan.notes)


@pytest.mark.slow
def test_vllm_is_asked_which_families_it_has(tmp_path, needs_vllm):
    config = load_config(toy_settings(tmp_path, {"A.rollout.name": "auto"}))
    for folder, expected in ((falcon(), True), (tiny("doge"), False)):
        model = ModelSource(str(folder))
        assert with_engines(config, model, admitted_shape(config, model, VOCABULARY)).traits.in_vllm == expected


def test_vllms_cache_holds_only_the_latent_vector(tmp_path):
    engine = plan_for(tmp_path, deepseek_v3()).engine
    layers, latent_width, value_bytes = 2, 32 + 16, 4
    assert engine.cache_bytes == engine.cache_tokens * layers * latent_width * value_bytes


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(stock_engine, "ROUND_TOKENS", 7)
    made = StockEngine(torch.device("cpu"), source(), EnginePlan(), VOCABULARY, (EOS, STOP))
    made.load_weights(plain_model(tiny()).named_parameters())
    return made


@pytest.mark.parametrize(
    "sampling", [Sampling(0.0), Sampling(1.3, top_k=20, top_p=0.8, min_p=0.2, repetition_penalty=1.5)]
)
def test_the_transformers_engine_draws_what_the_native_one_draws_also_after_a_pause(engine, sampling):
    requests = make_requests([1, 9], max_tokens=16, sampling=sampling)
    ended = generate(engine, requests)
    assert tokens_of(ended) == tokens_of(generate(native_engine(), requests))
    assert_log_probs_are_right(tiny(), requests, ended)

    paused = paused_after(1, engine, requests)
    rest = generate(engine, resumed(requests, paused))
    joined = [
        np.concatenate([start.token_ids, end.token_ids]).tolist() for start, end in zip(paused, rest, strict=True)
    ]
    assert joined == tokens_of(ended)


def test_the_transformers_engine_obeys_stops(engine):
    assert_obeys_own_stops(engine, tiny())


@pytest.mark.slow
def test_an_unpacked_model_with_lora_a_critic_a_reference_and_kept_ids(pool, tmp_path, messages):
    changes = {
        "A.model.lora_rank": 4,
        "algorithm.adv_estimator": "gae",
        "critic.model.path": str(mamba()),
        "A.actor.use_kl_loss": True,
        "A.rollout.keep_sampling_mask": True,
        "A.rollout.top_k": 20,
    }
    assert_trains(pool(2), tmp_path, falcon(), "transformers", changes)
    assert "Slow path: the critic" in messages.text
