"""Gated delta layers in packed sequences and in the native engine. tests/test_families.py has each family's basics."""

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from support.batches import FULL_LOSS, assert_equal, plain_update, random_batch, whole
from support.delta_kernels import GROUPS, random_inputs, segments_of
from support.engines import (
    assert_log_probs_are_right,
    generate,
    make_requests,
    native_engine_of,
    paused_after,
    resumed,
    tokens_of,
)
from support.family_runs import assert_vllm_reads, pool_for
from support.hybrids import HYBRIDS, assert_vllm_follows_training, tiny_qwen
from support.marks import slow_except
from support.models import VOCABULARY
from support.runs import column, toy_settings, train, write_rows
from support.vision import loaded_prompts, mini_batch, pictured_rows
from support.workers import inside, start_actor
from verl_like.algorithms.losses import actor_loss
from verl_like.models.admission import admit
from verl_like.models.delta_layer import DeltaHeads
from verl_like.models.lora import Lora
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.models.recurrence import Recurrence
from verl_like.models.source import ModelSource
from verl_like.planning.plan import Limits
from verl_like.rollout.engine import Sampling
from verl_like.rollout.native.admission import why_not_native

SAMPLING = Sampling(ignore_eos=True)
WITH_IMAGES = ("qwen3_5", "qwen3_5_moe", "qwen3_vl_moe")
UNEVEN_HEADS = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_value_head_dim": 24}


def by_definition(inputs, places):
    """The outputs of the sequence that these places make up, one token and one head at a time."""
    heads = inputs.heads
    taps = inputs.weight.shape[2]
    sums = torch.conv1d(inputs.mixed[places].T, inputs.weight, padding=taps - 1, groups=len(inputs.weight))
    queries, keys, values = heads.split(torch.nn.functional.silu(sums.T[: len(places)]))
    queries, keys = (part / (part.square().sum(2, keepdim=True) + 1e-6).sqrt() for part in (queries, keys))
    outputs = []
    for head in range(heads.values):
        key_head = head * heads.keys // heads.values
        state = torch.zeros(heads.key_dim, heads.value_dim)
        for token, place in enumerate(places):
            key = keys[token, key_head]
            state = state * inputs.log_decay[place, head].exp()
            state = state + inputs.strength[place, head] * key.outer(values[token, head] - key @ state)
            outputs.append(queries[token, key_head] @ state / heads.key_dim**0.5)
    return torch.stack(outputs).unflatten(0, (heads.values, -1)).transpose(0, 1)


def test_each_response_continues_its_prompt_with_gradients():
    torch.manual_seed(0)
    segments = segments_of(GROUPS)
    inputs = random_inputs(DeltaHeads(1, 8, 2, 4), sum(segments.query_lengths))
    found = Recurrence(segments, taps=4)(None, inputs)
    parts = []
    start = 0
    for prompt_length, response_lengths in GROUPS:
        prompt = list(range(start, start + prompt_length))
        parts.append(by_definition(inputs, prompt))
        start += prompt_length
        for length in response_lengths:
            parts.append(by_definition(inputs, prompt + list(range(start, start + length)))[prompt_length:])
            start += length
    expected = torch.cat(parts)
    assert_equal(found, expected)
    upstream = torch.randn_like(found)
    assert_equal(*(torch.autograd.grad(output, inputs[1:], upstream) for output in (found, expected)), 1e-4)


def assert_plain(actor, folder, batch):
    outputs, _, gradients = plain_update(folder, batch, FULL_LOSS)
    assert_equal(actor.backward(batch).tokens, outputs, 2e-5)
    found = actor.gradients()[0]
    expected = {name: torch.zeros_like(found[name]) if grad is None else grad for name, grad in gradients.items()}
    largest = max(float(gradient.abs().max()) for gradient in expected.values())  # 27 for a batch of one token
    assert_equal(found, expected, 2e-5 * max(1, largest))


@pytest.mark.parametrize("family", slow_except(HYBRIDS, "qwen3_next"))
def test_ulysses_splits_key_heads_that_the_ranks_do_not_divide(pool, family):
    folder = tiny_qwen(family, **UNEVEN_HEADS)
    actor = start_actor(pool(2), folder, sequence_parallel=2, recomputed_layers=2, training=Limits(60))
    assert_plain(actor, folder, whole(random_batch(prompt_lengths=(5, 1, 70, 2), n=2)))


@pytest.mark.parametrize("family", slow_except(WITH_IMAGES, "qwen3_5"))
def test_images_give_the_plain_gradient_under_ulysses(pool, tmp_path, family):
    folder = tiny_qwen(family)
    actor = start_actor(pool(2), folder, sequence_parallel=2, training=Limits(30))
    assert_plain(actor, folder, mini_batch(loaded_prompts(folder, tmp_path, (1, 0, 2))))


@pytest.mark.slow
@pytest.mark.parametrize("family", HYBRIDS)
def test_adapters_on_the_delta_layers_get_pefts_gradients(pool, tmp_path, family):
    torch.manual_seed(0)
    folder = tiny_qwen(family)
    config = peft.LoraConfig(r=3, target_modules=r".*linear_attn\.(in|out)_proj.*", init_lora_weights=False)
    model = peft.get_peft_model(plain_model(folder), config).eval()
    model.save_pretrained(tmp_path)
    model = model.base_model.model
    batch = whole(random_batch())
    outputs = plain_outputs(model, batch, VOCABULARY)
    actor_loss(outputs, batch.tokens, FULL_LOSS)[0].backward()
    actor = start_actor(pool(2), folder, lora=Lora(path=tmp_path), sequence_parallel=2, training=Limits(24))
    assert_equal(actor.backward(batch).tokens, outputs, 2e-5)
    assert_equal(actor.gradients()[0], {name: p.grad for name, p in model.named_parameters() if p.requires_grad})


@pytest.mark.parametrize("family", slow_except([*HYBRIDS, "qwen3_vl_moe"], "qwen3_5_moe"))
def test_lora_a_critic_and_images_train_together_and_export(pool, tmp_path, family):
    folder = tiny_qwen(family)
    changes = {
        "algorithm.adv_estimator": "gae",
        "A.model": {"path": str(folder), "lora_rank": 4},
        "A.actor": {"optim": {"lr": 1e-2}, "checkpoint": {"save_contents": ["hf_model"]}},
        "critic.model.path": str(folder),
        "data.max_prompt_length": 64,
        "trainer.save_freq": 2,
    }
    if family in WITH_IMAGES:
        changes["data.train_files"] = write_rows(tmp_path / "rows.jsonl", pictured_rows(tmp_path))
    steps = train(pool(2), toy_settings(tmp_path, changes))
    assert max(column(steps, "training/rollout_probs_diff_max")) < 1e-4
    assert min(column(steps, "actor/grad_norm") + column(steps, "critic/grad_norm")) > 0

    exported = tmp_path / "run/global_step_2/actor/huggingface"
    before, after = (dict(plain_model(path).named_parameters()) for path in (folder, exported))
    assert any(not torch.equal(before[name], after[name]) for name in before if "_attn." in name)
    assert all((before[name] - after[name]).abs().max() < 0.1 for name in before)
    published, written = (load_file(path / "model.safetensors") for path in (folder, exported))
    shapes = {name: tensor.shape for name, tensor in published.items() if not name.startswith("mtp.")}
    assert {name: tensor.shape for name, tensor in written.items()} == shapes


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next"])
def test_routes_are_replayed_under_expert_parallelism(pool, tmp_path, family):
    changes = {
        "A.model.path": str(tiny_qwen(family)),
        "A.actor": {"router_replay": {"mode": "R3"}, "fsdp_config": {"expert_parallel_size": 2}},
        "A.rollout.enable_rollout_routing_replay": True,
    }
    steps = train(pool(2), toy_settings(tmp_path, changes))
    assert max(column(steps, "training/rollout_probs_diff_max")) < 1e-4
    assert min(column(steps, "actor/routes/given")) > 0
    assert column(steps, "actor/routes/differ_as_used") == [0, 0]


@pytest.mark.slow
def test_compiled_blocks_give_the_plain_gradient_and_compile_once(pool):
    ranks = pool(1)
    folder = tiny_qwen()
    actor = start_actor(ranks, folder, compile=True, keep_gathered=True, recomputed_layers=1, training=Limits(60))

    def compilations(rank):
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert_plain(actor, folder, whole(random_batch()))
    before = inside(ranks, compilations)
    assert_plain(actor, folder, whole(random_batch(1, (7, 2, 15), 4)))
    assert_plain(actor, folder, whole(random_batch(2, (3,), 1, longest=1)))
    assert inside(ranks, compilations) == before


@pytest.mark.parametrize("values", [False, True], ids=["policy", "critic"])
@pytest.mark.parametrize("family", [*HYBRIDS, "qwen3_vl_moe"])
def test_the_families_are_admitted_packed(family, values):
    source = ModelSource(str(tiny_qwen(family)), values=values)
    assert admit(source) is None
    if not values:
        assert why_not_native(source) is None


@pytest.mark.parametrize("seed", slow_except(range(12), 0, 1))
def test_states_follow_their_requests_through_any_schedule(seed):
    """Groups are admitted in parts, slots are reused, and the cache is small enough to preempt."""
    draw = np.random.default_rng(seed)
    folder = tiny_qwen(HYBRIDS[2 * seed % 3], **UNEVEN_HEADS)
    requests = make_requests([1, 2, *draw.integers(3, 70, 2), 1], 3, 20, SAMPLING, seed)
    plan = {"max_requests": int(draw.integers(2, 8)), "cache_tokens": 1, "prefill_tokens": 40, "max_length": 90}
    engine = native_engine_of(folder, round_steps=int(draw.integers(1, 9)), **plan)
    assert_log_probs_are_right(folder, requests, generate(engine, requests))


def test_a_preempted_response_gets_its_states_again():
    folder = tiny_qwen()
    engine = native_engine_of(folder, max_length=64, cache_tokens=140)
    requests = make_requests((3, 5), 2, 50, SAMPLING)
    ended = generate(engine, requests)
    assert engine.scheduler.preemptions > 0
    assert_log_probs_are_right(folder, requests, ended)


@pytest.mark.parametrize("rows", [3, 16])
def test_paused_responses_go_on_after_a_sleep_under_new_weights(rows):
    old, new = tiny_qwen(), tiny_qwen(seed=1)
    engine = native_engine_of(old, max_requests=rows, prefill_tokens=30, max_length=64)
    requests = make_requests((1, 2, 19), 4, 8, SAMPLING)
    rest = resumed(requests, paused_after(2 if rows == 16 else 1, engine, requests))
    engine.sleep()
    assert not any(cache.untyped_storage().nbytes() for cache in engine._model.caches)
    engine.wake()
    engine.load_weights(plain_model(new).named_parameters())
    ended = generate(engine, rest)
    assert [len(r.drawn_ids) + len(tokens) for r, tokens in zip(rest, tokens_of(ended), strict=True)] == [8] * 12
    assert_log_probs_are_right(new, rest, ended)


@pytest.mark.slow
@pytest.mark.parametrize("family", HYBRIDS)
def test_vllm_follows_training_and_reads_the_export(pool, tmp_path, family):
    ranks = pool_for(pool, tiny_qwen(family), "vllm")
    changes = {"trainer.save_freq": 2, "A.actor.checkpoint.save_contents": ["hf_model"]}
    assert_vllm_follows_training(ranks, tmp_path, family, changes)
    assert_vllm_reads(ranks, tmp_path / "run/global_step_2/actor/huggingface", "bfloat16", tolerance=0.05)
