"""A model gives transformers' results, packed or one sequence at a time, or is refused with a reason."""

import re
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.batches import plain_update, random_batch, relative_error, whole
from support.marks import slow_except
from support.models import LOGITS, source, tiny
from support.runs import toy_settings, train
from support.workers import start_actor
from verl_like.errors import InputError
from verl_like.models import admission, attention, families
from verl_like.models.admission import admit, random_copy
from verl_like.models.source import ModelSource
from verl_like.models.wrappers import is_wrapper
from verl_like.rollout.native.admission import why_not_native

EXPERTS = {"num_experts_per_tok": 2, "sliding_window": 4}
# Families with a habit that packing can get wrong.
HABITS = {
    "hyperclovax": {"logits_scaling": 0.25},
    "phimoe": EXPERTS | {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32, "use_sliding_window": True},
}
# What the sweep sets where a family's default config is incomplete, or leaves a feature of its checkpoints off.
COMPLETIONS = {
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hyperclovax": {"logits_scaling": 0.25},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "phimoe": {"sliding_window": 4096},
    "qwen2_moe": {"use_sliding_window": True},
}
LAYERS = 4
MUST_BE_PACKED = {"gemma2", "gemma3_text", "glm4_moe", "gpt2", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe"}
MUST_BE_PACKED |= {"qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}


def assert_plain_through_fsdp(ranks, folder):
    """Independent of the admission check: from files, sharded, and on longer sequences."""
    batch = whole(random_batch())
    outputs, _, gradients = plain_update(folder, batch)
    gradients = {name: gradient for name, gradient in gradients.items() if gradient is not None}
    actor = start_actor(ranks, folder)
    assert (actor.backward(batch).tokens["log_probs"] - outputs["log_probs"]).abs().max() < 1e-3
    assert relative_error(actor.gradients()[0], gradients) < 1e-3


@pytest.mark.parametrize("family", HABITS)
def test_families_with_a_habit_of_their_own_give_the_plain_gradient(pool, family):
    assert admit(source(family, **HABITS[family])) is None
    assert why_not_native(source(family, **HABITS[family])) is None
    assert_plain_through_fsdp(pool(1), tiny(family, **HABITS[family]))


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("hyperclovax", "log-probs differ .* even in a short sequence"),
        ("phimoe", "log-probs differ .* longer than its attention window"),
        ("qwen2_moe", "log-probs differ .* longer than its attention window"),
    ],
)
def test_an_unknown_habit_is_noticed_even_if_the_window_is_long(monkeypatch, family, message):
    monkeypatch.delitem(families.records(), family)
    assert re.search(message, admit(source(family, **HABITS[family] | {"sliding_window": 1024})).reason)


def test_a_wrong_gradient_under_right_log_probs_is_noticed(monkeypatch):
    by_segment = attention.by_segment
    monkeypatch.setattr(attention, "by_segment", lambda query, key, *rest: by_segment(query, key.detach(), *rest))
    assert re.search(r"its gradient of \S+ differs", admit(source("llama")).reason)


def test_a_family_that_freezes_a_parameter_of_its_own_is_admitted(tmp_path):
    transformers.AutoConfig.for_model("ernie4_5_moe", num_hidden_layers=2).save_pretrained(tmp_path)
    source = ModelSource(str(tmp_path))
    assert source.shape(LOGITS).frozen_parameters > 0
    assert admit(source) is None


def test_a_value_model_is_checked_too(monkeypatch):
    critic = ModelSource(str(tiny("qwen2_moe", **HABITS["qwen2_moe"])), "critic.model", values=True)
    assert admit(critic) is None
    monkeypatch.delitem(families.records(), "qwen2_moe")
    assert "values differ" in admit(critic).reason


def test_a_dry_run_says_that_doge_is_not_packed_and_the_check_can_be_skipped(tmp_path, messages):
    changes = {"A.model.path": str(tiny("doge")), "trainer.dry_run": True}
    train(None, toy_settings(tmp_path, changes | {"A.rollout.name": "hf"}))
    assert re.search(r"Slow path: the actor runs one sequence at a time .* log-probs differ", messages.text)
    train(None, toy_settings(tmp_path, changes | {"trainer.check_models": False}))
    assert "Unchecked" in messages.text


def test_a_model_that_only_the_native_engine_gets_wrong_is_sent_to_another(tmp_path):
    folder = tiny("diffllama")  # it attends twice in each layer, with other values, and a layer has one cache
    assert admit(ModelSource(str(folder))) is None
    with pytest.raises(InputError, match=r"the native engine cannot serve this model: .* differ.*rollout\.name=auto"):
        train(None, toy_settings(tmp_path, {"A.model.path": str(folder), "trainer.dry_run": True}))


def test_a_large_config_is_checked_without_weights_and_draws_nothing_from_the_global_generator(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=128256).save_pretrained(tmp_path)
    before = torch.get_rng_state()
    assert admit(ModelSource(str(tmp_path))) is None
    assert torch.equal(torch.get_rng_state(), before)
    assert random_copy(ModelSource(str(tmp_path), shrunken=True)).num_parameters() < 2e6


@pytest.mark.parametrize("family", slow_except(["qwen3_5_moe", "qwen3_5", "qwen3_next", "gemma3_text"], "qwen3_5_moe"))
def test_rounding_stays_far_below_the_tolerance_in_a_deep_model(tmp_path, monkeypatch, family):
    config = transformers.AutoConfig.for_model(family)
    text = config.get_text_config()
    text.num_hidden_layers = 64
    text.layer_types = (text.layer_types * 3)[:64]
    config.save_pretrained(tmp_path)
    monkeypatch.setattr(admission, "TOLERANCE", admission.TOLERANCE / 10)
    assert admit(ModelSource(str(tmp_path))) is None


def test_a_state_that_leaks_into_the_next_sequence_is_noticed_in_a_deep_hybrid(tmp_path, monkeypatch):
    transformers.AutoConfig.for_model("qwen3_5_text").save_pretrained(tmp_path)
    stock_layers = replace(families.records()["qwen3_5_text"], prepare=lambda model: None)
    monkeypatch.setitem(families.records(), "qwen3_5_text", stock_layers)
    assert "log-probs differ" in admit(ModelSource(str(tmp_path))).reason


@pytest.mark.parametrize("family", slow_except(["olmo_hybrid", "falcon_h1", "bailing_hybrid"], "olmo_hybrid"))
def test_the_check_of_a_recurrent_model_keeps_little_for_its_backward_pass(tmp_path, family):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    sizes = []

    def count(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        assert admit(ModelSource(str(tmp_path))) is not None
    assert 0 < sum(sizes) < 3e9


def write_shrunken(original, folder, has_plain_layers):
    """With transformers' own initial weights, its first layers, and room for the tests' batches."""
    config = ModelSource(str(original), shrunken=True).config()
    for name in [name for name in vars(config) if "vocab_size" in name]:
        setattr(config, name, LOGITS)
    if hasattr(config, "max_position_embeddings"):
        config.max_position_embeddings = 64
    layers = config.num_hidden_layers
    if has_plain_layers:
        for name, value in list(vars(config).items()):
            if isinstance(value, list) and len(value) == layers:
                setattr(config, name, value[:LAYERS])
        config.num_hidden_layers = min(layers, LAYERS)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The padding token's row starts at 0, and the gradient of a zero vector overflows in Gemma 4's many norms.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.02)
    model.save_pretrained(folder)
    return folder


def test_a_config_that_transformers_rejects_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "hidden_size": "large"}')
    with pytest.raises(InputError, match=r"cannot read .*config\.json"):
        admit(ModelSource(str(tmp_path)))


@pytest.fixture(scope="module")
def one_rank(shared_pools):
    """Borrowed once: removing the roles after each family would take longer than its test."""
    with shared_pools(1).borrowed() as ranks:
        yield ranks


@pytest.mark.slow
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_causal_language_model_equals_the_plain_reference_or_is_refused(one_rank, tmp_path, family):
    """Run it with `-s` to see each verdict."""
    try:
        transformers.AutoConfig.for_model(family, **COMPLETIONS.get(family, {})).save_pretrained(tmp_path)
    except Exception:  # it has no default config
        (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
    source = ModelSource(str(tmp_path))
    try:
        unpacked = admit(source)
        source.shape(LOGITS)
    except InputError as error:
        print(f"\n{family} is refused: {error}")
        assert family not in MUST_BE_PACKED
        return
    if unpacked:
        print(f"\n{family} is not packed: {unpacked.reason}")
        assert family not in MUST_BE_PACKED
        return
    config = source.config()
    if not is_wrapper(config):  # those have rows in support/families.py
        has_plain_layers = len(set(getattr(config, "layer_types", None) or ()) - {"sliding_attention"}) < 2
        has_plain_layers &= not config.per_layer_attributes
        has_plain_layers &= not getattr(config, "num_kv_shared_layers", 0)
        assert_plain_through_fsdp(one_rank, write_shrunken(tmp_path, tmp_path / "shrunken", has_plain_layers))
    print(f"\n{family} is packed; why not with the native engine: {why_not_native(source)}")
