"""The head, loading, precision and the optimizer."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from support.batches import FULL_LOSS, assert_equal, random_batch, whole
from support.models import VOCABULARY, source, tiny
from support.workers import AnyGroup, inside, start_actor
from verl_like.algorithms.losses import actor_loss
from verl_like.errors import InputError
from verl_like.models.heads import LanguageHead, LogitRule
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.models.source import ModelSource
from verl_like.parallel.offload import local
from verl_like.planning.plan import ModelPlan
from verl_like.workers.frozen import ReferenceWorker


@pytest.mark.parametrize(("chunk_rows", "keep_logits"), [(None, False), (3, False), (3, True)])
@pytest.mark.parametrize(("shift", "rule"), [(-200, LogitRule(200)), (0, LogitRule(130, 0.5, 2.0)), (0, LogitRule(60))])
def test_the_chunked_head_is_plain_log_softmax(shift, rule, chunk_rows, keep_logits):
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(16, 200), torch.randn(11, 16, requires_grad=True)
    layer.bias.data += shift
    labels, weights = torch.randint(60, (11,)), torch.randn(2, 11)

    def with_gradients(log_probs, entropy):
        loss = weights[0] @ log_probs + weights[1] @ entropy
        return log_probs, entropy, *torch.autograd.grad(loss, [hidden, layer.weight, layer.bias])

    logits = layer(hidden)[:, : rule.vocabulary] * rule.scale
    plain = ((torch.tanh(logits / rule.softcap) * rule.softcap if rule.softcap else logits) / 0.5).log_softmax(1)
    found = LanguageHead(rule, 0.5, keep_logits, chunk_rows)(
        SimpleNamespace(get_output_embeddings=lambda: layer), hidden, labels
    )
    assert found["log_probs"].max() <= 0
    expected = with_gradients(plain[range(11), labels], -(plain.exp() * plain).sum(1))
    assert_equal(with_gradients(**found), expected, 2e-4 if shift else 1e-5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_updates_equal_torchs_adamw_with_clipping(pool, ranks):
    config = FULL_LOSS.model_copy(
        update={"optim": FULL_LOSS.optim.model_copy(update={"clip_grad": 0.5, "weight_decay": 0.3})}
    )
    actor, model = start_actor(pool(ranks), tiny("llama"), config), plain_model(tiny("llama"))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.3)
    for seed in range(3):
        batch = whole(random_batch(seed))
        actor_loss(plain_outputs(model, batch, VOCABULARY), batch.tokens, config)[0].backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        optimizer.step()
        optimizer.zero_grad()
        assert actor.update(batch, 1e-4).shared["grad_norm"] == pytest.approx(norm, rel=1e-4)
        assert norm > 0.5
    assert_equal(actor.weights()[0], {name: parameter.detach() for name, parameter in model.named_parameters()})


def test_small_updates_survive_bfloat16_compute_and_rotary_tables_stay_float32(pool):
    ranks = pool(2)
    start_actor(ranks, tiny(), dtype="bfloat16")
    plan = ModelPlan("bfloat16", "bfloat16", shard_size=2)
    AnyGroup(ranks, "reference", ReferenceWorker, source(), plan, VOCABULARY, 1.0).log_probs(random_batch())

    def hundred_small_steps(rank):
        worker = rank.roles["actor"]
        weight = worker.model.parameters["model.norm.weight"]
        local(weight).fill_(1)
        for _ in range(100):
            weight.grad = torch.ones_like(weight)
            worker.learner.optimizer.step(1e-6)
        return float(1 - local(weight)[0])

    assert inside(ranks, hundred_small_steps) == pytest.approx([1e-4] * 2, rel=0.05)
    for tables in inside(
        ranks, lambda rank: [rank.roles[role].model.model.model.rotary_emb.inv_freq for role in ("actor", "reference")]
    ):
        assert_equal(tables, [plain_model(tiny()).model.rotary_emb.inv_freq] * 2, 0)


def test_each_rank_holds_only_its_share_and_tied_weights_stay_one(pool):
    ranks = pool(2)
    for family, tied in (("qwen2", True), ("llama", False)):
        actor = start_actor(ranks, tiny(family))
        actor.update(whole(random_batch()), 1e-3)
        held = inside(ranks, lambda rank: sum(local(p).numel() for p in rank.roles["actor"].model.parameters.values()))
        assert held == [plain_model(tiny(family)).num_parameters() // 2] * 2
        assert ("lm_head.weight" not in actor.weights()[0]) == tied


def test_a_pytorch_bin_file_loads_and_a_missing_weight_is_named(pool, tmp_path):
    folder, state = shutil.copytree(tiny(), tmp_path / "model"), plain_model(tiny()).state_dict()
    (folder / "model.safetensors").unlink()
    torch.save(state, folder / "pytorch_model.bin")
    assert_equal(start_actor(pool(2), folder).weights()[1]["model.norm.weight"], state.pop("model.norm.weight"), 0)
    torch.save(state, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"no weight for model\.norm\.weight"):
        start_actor(pool(2), folder)


def test_an_override_that_is_not_in_the_config_is_refused_by_name():
    with pytest.raises(InputError, match="The nearest is max_position_embeddings"):
        ModelSource(str(tiny()), overrides={"max_position_embedding": 9}).shape(VOCABULARY)
