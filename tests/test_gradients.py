"""Packing, shared prompts, Ulysses, sharding and micro-batches against one sequence at a time."""

import pytest
import torch
import transformers

from support.batches import actor_config, assert_equal, assert_plain, plain_update, random_batch, whole
from support.marks import slow_except
from support.models import FAMILIES, VOCABULARY, source, tiny
from support.workers import AnyGroup, inside, start_actor
from verl_like.algorithms.losses import critic_loss
from verl_like.algorithms.mini_batches import without_zero_advantages
from verl_like.batch import Batch
from verl_like.config.load import load_part
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.models.source import ModelSource
from verl_like.parallel.fsdp import gather
from verl_like.planning.plan import Limits, ModelPlan
from verl_like.workers.critic import CriticWorker
from verl_like.workers.frozen import ReferenceWorker

LAYOUTS = {
    "one rank": (1, {"keep_gathered": True}),
    "one rank, one response at a time": (1, {"training": Limits(4096, 1), "recomputed_layers": 1}),
    "two ranks": (2, {"training": Limits(24), "keep_gathered": True}),
    "Ulysses": (2, {"sequence_parallel": 2, "training": Limits(20), "recomputed_layers": 2}),
}
MORE_LAYOUTS = {
    "two responses at a time": (2, {"training": Limits(4096, 2)}),
    "replicated": (2, {"shard_size": 1, "training": Limits(30), "keep_gathered": True}),
    "offloaded": (2, {"compute_from_host": True, "offload_activations": True, "recomputed_layers": 2}),
    "three ranks": (3, {"training": Limits(16)}),
}


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "one rank", "Ulysses"))
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_plain_gradient(pool, family, layout):
    ranks, plan = LAYOUTS[layout]
    actor = start_actor(pool(ranks), tiny(family), temperature=0.7, **plan)
    assert_plain(actor, tiny(family), whole(random_batch()), temperature=0.7)


@pytest.mark.parametrize("layout", slow_except(MORE_LAYOUTS, "replicated", "offloaded"))
def test_further_layouts_give_the_plain_gradient(pool, layout):
    ranks, plan = MORE_LAYOUTS[layout]
    assert_plain(start_actor(pool(ranks), tiny(), **plan), tiny(), whole(random_batch()))


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 30))])
def test_random_shapes_and_budgets(pool, seed):
    torch.manual_seed(seed)
    groups, n, budget = (int(torch.randint(1, most, ())) for most in (6, 5, 60))
    batch = whole(random_batch(seed, torch.randint(1, 20, (groups,)).tolist(), n))
    actor = start_actor(pool(2), tiny("gemma2"), sequence_parallel=1 + seed % 2, training=Limits(budget))
    assert_plain(actor, tiny("gemma2"), batch)


@pytest.mark.parametrize("mode", ["token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"])
def test_aggregation_counts_over_the_whole_mini_batch(pool, mode):
    config = actor_config(loss_agg_mode=mode, use_kl_loss=True)
    batch = random_batch(prompt_lengths=(3, 4), n=2, longest=4)
    batch = whole(batch.with_tokens(advantages=batch.advantages / 10), config)
    assert_plain(start_actor(pool(2), tiny(), config, training=Limits(4096, 1)), tiny(), batch, config)


@pytest.mark.parametrize("sequence_parallel", [1, 2])
def test_a_rank_without_work_joins_the_collectives(pool, sequence_parallel):
    batch = whole(random_batch(prompt_lengths=[1], n=1, longest=1))
    assert_plain(start_actor(pool(2), tiny(), sequence_parallel=sequence_parallel), tiny(), batch)


def test_packed_samples_do_not_see_each_other(pool):
    actor = start_actor(pool(1), tiny())
    responses = [[9] * 5, [10], [11], [12] * 7]
    before, after = (
        actor.log_probs(Batch.from_lists([[20, 21], [22]], [0, 0, 1, 1], [first, *responses[1:]])).tokens["log_probs"]
        for first in (responses[0], [30] * 5)
    )
    assert torch.equal(before[5:], after[5:])
    assert (before[:5] != after[:5]).all()


def test_dropping_zero_advantages_and_old_log_probs_changes_no_gradient(pool):
    config, batch = actor_config(), random_batch()
    with torch.no_grad():
        old = plain_outputs(plain_model(tiny()), batch, VOCABULARY)["log_probs"]
    advantages = batch.advantages * batch.spread(batch.groups % 2)
    mini_batch = whole(batch.with_tokens(advantages=advantages, old_log_probs=old), config)
    shortened = without_zero_advantages(mini_batch).keep(["advantages", "loss_weights", "mean_weights"])
    assert len(shortened) == 6
    actor = start_actor(pool(2), tiny(), config, keep_gathered=True, training=Limits(16))
    actor.backward(shortened)
    assert_equal(actor.gradients()[0], plain_update(tiny(), mini_batch, config)[2])


def test_dropout_is_off_and_layers_are_still_recomputed(pool):
    folder, ranks = tiny("llama", attention_dropout=0.5), pool(1)
    actor, batch = start_actor(ranks, folder, recomputed_layers=2), random_batch()
    batch = batch.with_tokens(old_log_probs=actor.log_probs(batch).tokens["log_probs"])

    def count_calls(rank):
        rank.calls = []
        rank.roles["actor"].model.model.model.layers[0].self_attn.register_forward_pre_hook(
            lambda *_: rank.calls.append(1)
        )

    inside(ranks, count_calls)
    sums = actor.backward(whole(batch)).sums
    assert (sums["ppo_kl"], sums["pg_clipfrac"]) == (pytest.approx(0, abs=1e-7), 0)
    assert inside(ranks, lambda rank: len(rank.calls)) == [2]


@pytest.mark.parametrize("sequence_parallel", [1, 2])
def test_the_reference_gives_plain_log_probs(pool, sequence_parallel):
    plan, batch = ModelPlan(shard_size=2, sequence_parallel=sequence_parallel, inference=Limits(20)), random_batch()
    reference = AnyGroup(pool(2), "reference", ReferenceWorker, source("qwen3"), plan, VOCABULARY, 1.0)
    expected = plain_outputs(plain_model(tiny("qwen3")), batch, VOCABULARY)["log_probs"]
    assert_equal(reference.log_probs(batch).tokens["log_probs"], expected.detach())


@pytest.mark.parametrize(("ranks", "sequence_parallel"), [(1, 1), (2, 1), (2, 2)])
def test_the_critic_gives_plain_values_and_gradients(pool, tmp_path, ranks, sequence_parallel):
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        tiny(), num_labels=1, attn_implementation="eager"
    )
    model.eval().save_pretrained(tmp_path)
    config, batch = load_part({}).critic, random_batch()
    batch = whole(
        batch.with_tokens(values=torch.randn(batch.num_tokens), returns=torch.randn(batch.num_tokens)), config
    )
    prompts = [batch.prompts()[group] for group in batch.groups]
    sequences = zip(prompts, batch.split(batch.response_ids), strict=True)
    values = torch.cat([model(torch.cat([p, r]).long()[None]).logits[0, len(p) - 1 : -1, 0] for p, r in sequences])
    critic_loss({"values": values}, batch.tokens, config)[0].backward()

    def keep_gradients(rank):
        optimizer, parameters = rank.roles["critic"].learner.optimizer, rank.roles["critic"].model.parameters
        rank.found = {}
        optimizer.step = lambda lr: (
            rank.found.update({k: gather(p.grad, p.dtype, rank.device) for k, p in parameters.items()}) or 0.0
        )

    plan = ModelPlan(shard_size=ranks, sequence_parallel=sequence_parallel, training=Limits(24))
    ranks = pool(ranks)
    critic = AnyGroup(ranks, "critic", CriticWorker, ModelSource(str(tmp_path), values=True), plan, config)
    assert_equal(critic.values(batch).tokens["values"], values.detach() * batch.mask)
    inside(ranks, keep_gradients)
    critic.update(batch, 0.0)
    assert_equal(inside(ranks, lambda rank: rank.found)[0], {name: p.grad for name, p in model.named_parameters()})


@pytest.mark.slow
def test_compiled_blocks_and_head_give_the_plain_gradient_and_compile_once(pool):
    ranks = pool(1)
    actor = start_actor(ranks, tiny(), compile=True, keep_gathered=True, recomputed_layers=1, training=Limits(60))

    def compilations(rank):
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert_plain(actor, tiny(), whole(random_batch()))
    before = inside(ranks, compilations)
    assert_plain(actor, tiny(), whole(random_batch(1, (7, 2, 15), 4)))
    assert inside(ranks, compilations) == before
