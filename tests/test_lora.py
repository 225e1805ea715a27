"""LoRA against peft's own model: gradients, the reference, the engine and exports."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

from support.batches import FULL_LOSS, assert_equal, random_batch, whole
from support.engines import generate, log_prob_gaps, make_requests
from support.models import VOCABULARY, tiny
from support.runs import column, saved_tensors, toy_settings, train
from support.workers import AnyGroup, OpenActor, inside, start_actor, start_rollout
from verl_like.algorithms.losses import actor_loss
from verl_like.commands import model_merger
from verl_like.errors import InputError
from verl_like.models.lora import Lora
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.models.rounding import stochastic_bfloat16
from verl_like.models.source import ModelSource
from verl_like.models.weights import whole_weights
from verl_like.planning.plan import Limits, ModelPlan
from verl_like.rollout.engine import Sampling

LORA = {"A.model": {"lora_rank": 4, "lora_alpha": 12}, "A.actor": {"use_kl_loss": True, "optim": {"lr": 1e-2}}}


def stored_adapter(family, folder):
    torch.manual_seed(0)
    targets = ["q_proj", "o_proj"] if "moe" in family else "all-linear"
    model = peft.get_peft_model(
        plain_model(tiny(family)), peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    )
    model.save_pretrained(folder)
    return model.eval()


def adapted_actor(ranks, family, adapter, **plan):
    return start_actor(ranks, tiny(family), lora=Lora(path=adapter), **plan)


@pytest.mark.parametrize(
    ("family", "ranks", "plan"),
    [
        ("qwen2", 1, {"keep_gathered": True, "training": Limits(24)}),
        ("qwen2", 2, {"sequence_parallel": 2, "recomputed_layers": 2, "training": Limits(20)}),
        ("qwen3_moe", 2, {"keep_gathered": True, "training": Limits(24)}),
    ],
)
def test_gradients_equal_pefts_and_the_base_is_the_adapter_off(pool, tmp_path, family, ranks, plan):
    model, batch = stored_adapter(family, tmp_path), whole(random_batch())
    outputs = plain_outputs(model, batch, VOCABULARY)
    actor_loss(outputs, batch.tokens, FULL_LOSS)[0].backward()
    actor = adapted_actor(pool(ranks), family, tmp_path, **plan)
    assert_equal(
        actor.base_log_probs(batch).tokens["log_probs"],
        plain_outputs(plain_model(tiny(family)), batch, VOCABULARY)["log_probs"],
    )
    assert_equal(actor.backward(batch).tokens, outputs)
    expected = {name: p.grad for name, p in model.base_model.model.named_parameters() if p.requires_grad}
    assert_equal(actor.gradients()[0], expected)


def test_the_engine_gets_the_adapter(pool, tmp_path):
    stored_adapter("qwen2", tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "merged")
    ranks, requests = pool(2), make_requests(sampling=Sampling())
    adapted_actor(ranks, "qwen2", tmp_path / "adapter")
    ended = generate(start_rollout(ranks), requests)
    assert log_prob_gaps(tmp_path / "merged", requests, ended).max() < 1e-4
    assert log_prob_gaps(tiny(), requests, ended).mean() > 0.1


def small_adapter(folder):
    """A base that bfloat16 can hold, and an adapter that changes it by a small part of bfloat16's spacing."""
    base = plain_model(tiny()).bfloat16()
    shutil.copytree(tiny(), folder / "base")
    base.save_pretrained(folder / "base")
    model = stored_adapter("qwen2", folder / "adapter")
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            parameter.data *= 1e-4
    model.save_pretrained(folder / "adapter")
    changes = {
        f"{name}.weight": layer.get_delta_weight("default").detach()
        for name, layer in model.base_model.model.named_modules()
        if hasattr(layer, "lora_A")
    }
    return ModelSource(str(folder / "base"), lora=Lora(path=folder / "adapter")), base.state_dict(), changes


def surviving_share(weights, base, changes):
    """The slope of merged less base on the adapter's change."""
    kept = sum(((weights[name].float() - base[name].float()) * change).sum() for name, change in changes.items())
    return float(kept / sum(change.square().sum() for change in changes.values()))


def test_a_small_adapter_survives_on_its_way_to_a_bfloat16_engine_and_export(pool, tmp_path):
    def sent_to_the_engine(rank):
        weights = whole_weights(rank.roles["actor"].model.model, torch.bfloat16, rank)
        return {name: tensor.detach().bfloat16() for name, tensor in weights}

    source, base, changes = small_adapter(tmp_path)
    ranks = pool(2)
    plan = ModelPlan(dtype="bfloat16", shard_size=2)
    AnyGroup(ranks, "actor", OpenActor, source, plan, FULL_LOSS, VOCABULARY, 1.0)
    first, second = inside(ranks, sent_to_the_engine)
    assert_equal(first, second, 0)
    assert surviving_share(first, base, changes) == pytest.approx(1, abs=0.1)

    frozen = {"A.actor.optim.lr": 0, "trainer": {"total_training_steps": 1, "save_freq": 1}}
    model = {"A.model": {"path": str(tmp_path / "base"), "lora_adapter_path": str(tmp_path / "adapter")}}
    train(ranks, toy_settings(tmp_path, frozen | model))
    checkpoint = f"--local_dir={tmp_path / 'run/global_step_1/actor'}"
    model_merger.main(["merge", checkpoint, f"--target_dir={tmp_path / 'merged'}", "--dtype=bfloat16"])
    assert_equal(load_file(tmp_path / "merged/model.safetensors"), first, 0)
    assert model_merger.main(["test", checkpoint, f"--test_hf_dir={tmp_path / 'merged'}"]) == 0


def test_rounding_is_unbiased_and_keeps_what_bfloat16_can_hold():
    step = 2**-7  # between 1 and 2
    for value in (1 + step / 10, -1 - step * 0.7):
        rounded = stochastic_bfloat16(torch.full((500, 400), value), seed=0).double()
        assert rounded.abs().unique().tolist() == [1, 1 + step]
        assert float(rounded.mean()) == pytest.approx(value, abs=step / 200)
    torch.manual_seed(0)
    exact = torch.randn(300, 200).bfloat16()
    exact[0, :4] = torch.tensor([0, torch.inf, -torch.inf, torch.nan])
    torch.testing.assert_close(stochastic_bfloat16(exact.float(), seed=1), exact, rtol=0, atol=0, equal_nan=True)
    device_nan = torch.full((4, 4), 2**31 - 1, dtype=torch.int32).view(torch.float32)  # as a GPU writes it
    assert stochastic_bfloat16(device_nan, seed=2).isnan().all()


def test_a_run_trains_only_the_adapter_and_exports_in_both_forms(pool, tmp_path, messages):
    steps = train(pool(2), toy_settings(tmp_path, LORA | {"trainer.save_freq": 2}))
    assert column(steps, "actor/grad_norm") == pytest.approx(
        column(train(pool(1), toy_settings(tmp_path / "one", LORA)), "actor/grad_norm"), rel=1e-3
    )
    assert steps[1]["actor/kl_loss"] == pytest.approx(0, abs=1e-8)
    assert steps[2]["actor/kl_loss"] > 1e-4
    assert "Reference:" not in messages.text
    checkpoint = tmp_path / "run/global_step_2/actor"
    assert all("lora_" in name for name in saved_tensors(checkpoint) if name.startswith("optimizer.exp"))

    for form in ("merged", "adapter"):
        model_merger.main(["merge", f"--local_dir={checkpoint}", f"--target_dir={tmp_path / form}", f"--lora={form}"])
    described = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (described["r"], described["lora_alpha"]) == (4, 12)
    batch, actor = random_batch(), adapted_actor(pool(1), "qwen2", tmp_path / "adapter")
    actor.load(checkpoint, ["model"])
    trained = actor.log_probs(batch).tokens
    for model in (
        plain_model(tmp_path / "merged"),
        peft.PeftModel.from_pretrained(plain_model(tiny()), tmp_path / "adapter"),
    ):
        assert_equal(plain_outputs(model, batch, VOCABULARY), trained)
    assert (plain_outputs(plain_model(tiny()), batch, VOCABULARY)["log_probs"] - trained["log_probs"]).abs().max() > 0.1


def test_going_on_from_an_adapter_starts_with_no_kl(pool, tmp_path):
    stored_adapter("qwen2", tmp_path / "adapter")
    steps = train(pool(1), toy_settings(tmp_path, LORA | {"A.model.lora_adapter_path": str(tmp_path / "adapter")}))
    assert steps[1]["actor/kl_loss"] == pytest.approx(0, abs=1e-8)


def test_under_bfloat16_only_the_adapter_has_float32_masters(pool, tmp_path):
    changes = LORA | {"A.actor.fsdp_config.dtype": "bfloat16", "trainer.save_freq": 2}
    assert min(column(train(pool(2), toy_settings(tmp_path, changes)), "actor/grad_norm")) > 0
    stored = saved_tensors(tmp_path / "run/global_step_2/actor")
    types = {("lora_" in name, tensor.dtype) for name, tensor in stored.items() if name.startswith("model.")}
    assert types == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": ["query"]}, "leaves no linear layer. The model has q_proj, k_proj"),
        ({"exclude_modules": "*visual"}, "is no regular expression"),
        ({"lora_adapter_path": "/no/adapter"}, "lora_adapter_path: /no/adapter/adapter_config.json cannot be used"),
    ],
)
def test_bad_settings_are_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train(None, toy_settings(tmp_path, {"A.model": {"lora_rank": 4} | changes}))
