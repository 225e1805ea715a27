"""Routing replay: what the engines report, and the update with those experts against stock transformers."""

import copy
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from support import replay
from support.agents import gsm8k_rows, tool_file
from support.batches import actor_config, assert_equal, random_batch, whole
from support.engines import generate, make_requests, native_engine, tokens_of
from support.marks import slow_except
from support.models import tiny, tiny_caller
from support.runs import column, toy_rows, toy_settings, train, write_rows
from support.workers import inside, start_actor
from verl_like.batch import Batch
from verl_like.data.order import Position
from verl_like.errors import InputError
from verl_like.extras import ROUTES
from verl_like.models.plain import plain_model
from verl_like.models.routers import gate_rule, route_in_float32, routers_of, tap_routers
from verl_like.parallel.torch_private import configure_compiler
from verl_like.planning.plan import Limits
from verl_like.rollout.engine import Completion, Sampling
from verl_like.rollout.extras import extras_of_sequence, with_extras, with_routes
from verl_like.rollout.messages import Drawn
from verl_like.sampling.stored_queue import StoredGroup, StoredQueue

MOE = "qwen3_moe"
MODE = "A.actor.router_replay.mode"
GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
SMALL = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTERS = {
    "qwen3_moe": {"num_experts": 8, "norm_topk_prob": True, **SMALL},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 8},
    "glm4_moe": {"routed_scaling_factor": 2.5, **GROUPED, **SMALL},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, **GROUPED, **SMALL},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "vocab_size_per_layer_input": 320,
    },
}
LAYOUTS = {
    "one rank, recomputed": (1, {"training": Limits(30), "recomputed_layers": 2}),
    "Ulysses": (2, {"sequence_parallel": 2, "training": Limits(20), "recomputed_layers": 1}),
    "expert parallelism": (2, {"expert_parallel": 2, "training": Limits(24), "recomputed_layers": 2}),
    "both, offloaded": (2, {"expert_parallel": 2, "sequence_parallel": 2, "offload_activations": True}),
}


def replaying(mode):
    return actor_config(use_kl_loss=True, kl_loss_coef=0.1, entropy_coeff=0.01, router_replay={"mode": mode})


def batch_with_routes():
    batch = random_batch()
    return whole(with_routes(batch, replay.random_routes(batch)))


@pytest.mark.parametrize("family", ROUTERS)
def test_a_router_weighs_given_experts_as_its_own_code_would(family):
    model = plain_model(tiny(family, **ROUTERS[family]))
    layer, router = routers_of(model).popitem()
    stock = copy.deepcopy(router)
    hidden = torch.randn(12, 128)
    chosen = torch.rand(12, 8).argsort()[:, :2]
    upstream = torch.randn(12, 2)
    with replay.choosing(stock, chosen.numpy()[:9], 8):
        _, expected_weights, expected_experts = stock(hidden)
    (expected_weights * upstream).sum().backward()

    tap = tap_routers(model, gate_rule(model))[layer]
    tap.forced = torch.cat([chosen[:9], torch.full((3, 2), -1)])
    _, weights, experts = router(hidden)
    (weights * upstream).sum().backward()
    assert torch.equal(experts, expected_experts)
    assert_equal(weights, expected_weights)
    assert_equal([p.grad for p in router.parameters()], [p.grad for p in stock.parameters()])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [("qwen2", {}, "needs a mixture of experts"), ("phimoe", {"num_local_experts": 4}, "PhimoeTopKRouter does not")],
)
def test_a_model_that_cannot_replay_is_refused_at_the_start(tmp_path, family, changes, message):
    settings = {MODE: "R3", "A.model.path": str(tiny(family, **changes)), "trainer.check_models": False}
    with pytest.raises(InputError, match=message):
        train(None, toy_settings(tmp_path, settings | {"trainer.dry_run": True}))


def test_float32_routers_take_their_product_in_float32():
    model = plain_model(tiny(MOE)).bfloat16()
    router = routers_of(model)[0]
    hidden = torch.randn(12, 128).bfloat16()
    assert route_in_float32(model)
    assert torch.equal(router(hidden)[0], hidden.float() @ router.weight.float().T)


def test_one_compilation_serves_all_routers_and_lengths_and_no_untapped_one():
    model = plain_model(tiny(MOE))
    untapped = copy.deepcopy(routers_of(model)[0])
    route_in_float32(model)
    taps = tap_routers(model, gate_rule(model))
    configure_compiler()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda router, hidden: router(hidden), backend=counter, dynamic=True, fullgraph=True)
    for tokens in (5, 9):
        hidden = torch.randn(tokens, 128)
        for layer, router in routers_of(model).items():
            taps[layer].forced = torch.rand(tokens, 4).argsort()[:, :2].clone()
            assert torch.equal(compiled(router, hidden)[2], taps[layer].forced)
            assert torch.equal(taps[layer].own, torch.topk(hidden @ router.weight.T, 2).indices)
    assert counter.frame_count == 1
    assert torch.equal(compiled(untapped, hidden)[2], untapped(hidden)[2])


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "Ulysses", "expert parallelism"))
def test_given_routes_give_the_plain_gradient(pool, layout):
    ranks, plan = LAYOUTS[layout]
    batch = batch_with_routes()
    outputs, gradients = replay.plain_update(tiny(MOE), batch)
    actor = start_actor(pool(ranks), tiny(MOE), replaying("R3"), **plan)
    assert_equal(actor.log_probs(batch).tokens, outputs)
    assert_equal(actor.backward(batch).tokens, outputs)
    assert_equal(actor.gradients()[0], gradients)
    assert gradients["model.layers.0.mlp.gate.weight"].abs().max() > 1e-4

    metrics = actor.update(batch, 0.0).shared
    assert metrics["routes/differ_as_used"] == 0
    assert metrics["routes/differ_unaided"] == pytest.approx(5 / 6, abs=0.1)  # two of four experts, at random


def test_measuring_changes_no_route(pool):
    batch = batch_with_routes()
    actor = start_actor(pool(2), tiny(MOE), replaying("measure"))
    output = actor.update(batch, 0.0)
    assert_equal(output.tokens, replay.plain_update(tiny(MOE), replace(batch, extras={}))[0])
    assert output.shared["routes/differ_as_used"] == output.shared["routes/differ_unaided"] > 0.5


@pytest.mark.parametrize("sequence_parallel", [1, 2])
def test_r2_records_the_routes_of_the_old_policy(pool, sequence_parallel):
    folder = tiny(MOE, num_hidden_layers=4, decoder_sparse_step=2)
    batch = random_batch()
    actor = start_actor(pool(2), folder, replaying("R2"), sequence_parallel=sequence_parallel, inference=Limits(20))
    recorded = actor.log_probs(batch).extras[ROUTES]
    model = plain_model(folder)
    for group, response, routes in zip(batch.groups, batch.split(batch.response_ids), recorded, strict=True):
        expected = replay.plain_routes(model, torch.cat([batch.prompts()[group], response[:-1]]))
        np.testing.assert_array_equal(np.sort(routes[:, [1, 3]]), expected)


@pytest.mark.parametrize("seed", slow_except(range(8), 0, 1))
def test_the_native_engine_reports_routes_through_pauses_and_preemptions(seed):
    draw = np.random.default_rng(seed)
    engine = native_engine(
        MOE,
        max_length=80,
        cache_tokens=int(draw.integers(250)),
        max_requests=int(draw.integers(2, 9)),
        prefill_tokens=int(draw.integers(20, 100)),
        round_steps=int(draw.integers(1, 9)),
    )
    silent = make_requests([1, 17, 30], 3, 40, Sampling(stop=("a",)), seed)
    requests = [replace(request, sampling=replay.reporting(request.sampling)) for request in silent]
    expected = generate(engine, silent)
    completions = replay.drawn_with_pauses(engine, requests, steps=1000 if seed % 2 else 3)
    assert tokens_of(completions) == tokens_of(expected)
    assert expected[0].routes is None
    replay.assert_routes_are_right(tiny(MOE), requests, completions)


@pytest.mark.slow
def test_the_native_engines_kernels_go_through_tapped_routers():
    pytest.importorskip("triton")
    program = "from support.replay import check_fused_routes; check_fused_routes()"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_vllm_reports_routes_and_kept_ids_through_pauses(pool):
    """The longest prompt is read from the prefix cache."""
    ranks = pool(2, vllm="experts")
    start_actor(ranks, tiny(MOE))
    replay.start_reporting_rollout(ranks, name="vllm").sync()
    sampling = replay.reporting(Sampling(0.3, top_k=20, top_p=0.9, stop=("a", "b")))
    requests = make_requests([1, 17, 140], 2, 12, sampling)
    completions, _ = inside(ranks, lambda rank: replay.drawn_with_pauses(rank.roles["rollout"].engine, requests, 5))
    replay.assert_routes_are_right(tiny(MOE), requests, completions)
    replay.assert_kept_ids_explain_the_log_probs(tiny(MOE), requests, completions)


def turn(prompt, drawn, mark):
    """Its routes are all `mark`, and each token was kept together with `mark`."""
    routes = np.full((len(prompt) + len(drawn) - 1, 1, 1), mark, np.uint8)
    kept_ids = np.array([entry for token in drawn for entry in (token, mark, -1)], np.int32)
    return np.array(prompt), Completion(0, np.array(drawn), None, "stop", routes=routes, kept_ids=kept_ids)


def test_an_episode_takes_each_position_from_the_first_turn_that_passed_it():
    turns = [turn([1, 9], [8], 70), turn([1, 2], [3, 4], 71), turn([1, 2, 3, 4, 5], [6, 7, 8], 72)]
    extras = extras_of_sequence(np.array([1, 2]), np.array([3, 4, 5, 6, 7, 9]), turns)
    assert extras["routes"].ravel().tolist() == [70, 71, 71, 72, 72, 72, 72]
    assert replay.kept_lists(extras["kept_ids"]) == [[3, 71], [4, 71], [], [6, 72], [7, 72], []]


def test_a_batch_cuts_the_extras_where_its_shared_prompt_ends():
    completions = [turn([1, 2, 3], [4, 5], 70)[1], turn([1, 2], [6], 71)[1]]
    batch = with_extras(Batch.from_lists([[1, 2]], [0, 0], [[3, 4, 5], [6]]), completions)
    assert [replay.kept_lists(ids) for ids in batch.extras["kept_ids"].of_responses] == [
        [[], [4, 70], [5, 70]],
        [[6, 71]],
    ]
    assert [len(routes) for routes in batch.extras[ROUTES].of_responses] == [2, 0]
    assert batch.select([1]).extras[ROUTES].of_prompts[0].ravel().tolist() == [70, 70]


def test_a_stored_queue_keeps_routes_and_kept_ids():
    _, completion = turn([1, 2], [3, 4], 70)
    queue = StoredQueue(Position(), [StoredGroup(0, Position(), 0, [Drawn.by(0, completion)])], [])
    (restored,) = StoredQueue.from_bytes(queue.to_bytes()).groups[0].responses
    np.testing.assert_array_equal(restored.completion.routes, completion.routes, strict=True)
    np.testing.assert_array_equal(restored.completion.kept_ids, completion.kept_ids, strict=True)


def run(pool, folder, changes):
    settings = {
        "A.model.path": str(tiny(MOE, num_experts=16, norm_topk_prob=True)),
        "A.rollout.calculate_log_probs": True,
        "A.actor.use_kl_loss": True,
        "data.max_response_length": 24,
        "trainer.total_training_steps": 1,
        "trainer.check_models": False,
    }
    return train(pool, toy_settings(folder, settings | changes))


def test_with_replay_no_route_differs_from_those_of_a_rounding_engine(pool, tmp_path):
    rounding = {"A.rollout.dtype": "bfloat16", "A.rollout.n": 8}
    measured = run(pool(2), tmp_path / "a", rounding | {"A.rollout.enable_rollout_routing_replay": True})[1]
    replayed = run(pool(2), tmp_path / "b", rounding | {MODE: "R3"})[1]
    assert measured["actor/routes/differ_as_used"] > 0
    assert replayed["actor/routes/differ_unaided"] > 0
    assert replayed["actor/routes/differ_as_used"] == 0
    assert replayed["training/rollout_log_probs_diff_mean"] < measured["training/rollout_log_probs_diff_mean"]


def test_under_r2_later_updates_keep_the_routes_of_the_old_policy(pool, tmp_path):
    changes = {MODE: "R2", "A.actor.ppo_mini_batch_size": 2, "A.actor.ppo_epochs": 2, "A.actor.optim.lr": 1e-2}
    metrics = run(pool(2), tmp_path, changes)[1]
    assert metrics["actor/routes/differ_unaided"] > 0.1
    assert metrics["actor/routes/differ_as_used"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("feature", ["episodes", "asynchronous", "lora and critic", "compiled"])
def test_replay_and_the_sampling_mask_combine_with(pool, tmp_path, feature):
    features = {
        "episodes": {
            "A.model.path": str(tiny_caller(MOE)),
            "A.rollout.multi_turn.tool_config_path": tool_file(tmp_path, "verl.tools.gsm8k_tool.Gsm8kTool"),
            "data.train_files": write_rows(tmp_path / "rows.jsonl", gsm8k_rows(toy_rows(8))),
            "data.max_prompt_length": 600,
            "data.max_response_length": 90,
        },
        "asynchronous": {"trainer.v1.trainer_mode": "colocate_async", "data.max_response_length": 60},
        "lora and critic": {"A.model.lora_rank": 4, "algorithm.adv_estimator": "gae", "A.model.router_dtype": "fp32"},
        "compiled": {"A.actor.use_torch_compile": True, "A.model.enable_gradient_checkpointing": True},
    }
    both = {MODE: "R3", "A.rollout.keep_sampling_mask": True, "A.rollout.top_p": 0.9, "trainer.total_training_steps": 2}
    steps = run(pool(2), tmp_path, both | features[feature])
    assert min(column(steps, "actor/routes/given")) > 0
    assert column(steps, "actor/routes/differ_as_used") == [0, 0]
    assert steps[1]["actor/routes/differ_unaided"] < 0.002  # engine and trainer both compute in float32
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < (0.05 if feature == "asynchronous" else 1e-4)
    if feature == "episodes":
        assert sum(column(steps, "tools/calc_gsm8k_reward/calls")) > 0
