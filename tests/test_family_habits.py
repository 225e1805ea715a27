"""Sinks, chunks, rotary scaling by length and wrappers, beyond what every family is tested for."""

import json
import shutil

import pytest
import torch
import transformers

from support.batches import assert_equal, plain_update, random_batch, relative_error, whole
from support.families import gemma3, gemma4_shared, gpt_oss, llama4, moonlight, phi3, written
from support.family_runs import assert_trains, pool_for
from support.models import LOGITS, SIZES, VOCABULARY
from support.runs import toy_rows, toy_settings, train, write_rows
from support.workers import start_actor
from verl_like.commands import model_merger
from verl_like.config import load_config
from verl_like.errors import InputError
from verl_like.models import attention, blocks, sinks
from verl_like.models.admission import admit
from verl_like.models.attention import AttentionRule, Segments
from verl_like.models.heads import LanguageHead, LogitRule
from verl_like.models.packed_model import PackedModel
from verl_like.models.packing import pack
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.models.source import ModelSource
from verl_like.parallel.torch_private import configure_compiler
from verl_like.planning.plan import ModelPlan
from verl_like.rollout.vllm.overrides import config_overrides
from verl_like.trainer.inputs import policy_and_tokenizer

CPU = torch.device("cpu")


def flash_weights(query, key, layout, scale, window, mass=None):
    """[heads, queries, keys], as FlashAttention builds them from a log-sum-exp; and that log-sum-exp."""
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    query_offsets, key_offsets, *_ = layout
    visible = torch.zeros(scores.shape[1:], dtype=torch.bool)
    for segment in range(len(query_offsets) - 1):
        first_key, key_end = key_offsets[segment : segment + 2].tolist()
        for place in range(*query_offsets[segment : segment + 2].tolist()):
            own_key = key_end - (query_offsets[segment + 1] - place)
            start = first_key if window[0] < 0 else max(first_key, own_key - window[0])
            visible[place, start : own_key + 1] = True
    scores = scores.masked_fill(~visible, -torch.inf)
    mass = scores.logsumexp(2) if mass is None else mass
    return (scores - mass[..., None]).exp(), mass


def plain_flash_forward(query, key, value, *options):
    weights, mass = flash_weights(query, key, *options)
    return torch.einsum("hqk,khd->qhd", weights, value), mass


def plain_flash_backward(upstream, query, key, value, output, mass, layout, scale, window):
    """Algorithm 2 of FlashAttention-2 (Dao, 2023)."""
    weights, _ = flash_weights(query, key, layout, scale, window, mass)
    for_weights = torch.einsum("qhd,khd->hqk", upstream, value)
    for_scores = weights * (for_weights - (upstream * output).sum(2).T[..., None]) * scale
    for_query = torch.einsum("hqk,khd->qhd", for_scores, key)
    for_key = torch.einsum("hqk,qhd->khd", for_scores, query)
    return for_query, for_key, torch.einsum("hqk,qhd->khd", weights, upstream)


@pytest.mark.parametrize("window", [None, 3])
def test_sinks_around_flash_attentions_formulas_give_the_plain_gradient(monkeypatch, window):
    monkeypatch.setattr(sinks, "flash_forward", plain_flash_forward)
    monkeypatch.setattr(sinks, "flash_backward", plain_flash_backward)
    torch.manual_seed(0)
    segments = Segments(torch.tensor([4, 3, 5]), torch.tensor([0, 0, 0]), torch.tensor([0, 4, 4]), CPU)
    keys = len(segments.key_index)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((12, 2, 8), (keys, 2, 8), (keys, 2, 8), (2,))]
    upstream = torch.randn(12, 2, 8)

    def with_gradients(kernel):
        output = kernel(*inputs[:3], segments, AttentionRule(0.4, window, None, inputs[3]))
        return output, *torch.autograd.grad(output, inputs, upstream)

    assert_equal(with_gradients(attention.torch_varlen_with_sinks), with_gradients(attention.by_segment))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8, 20])
def test_chunks_hide_exactly_the_keys_of_other_chunks(size):
    """Prompts of 4 and 7 tokens, each with two responses."""
    lengths = torch.tensor([4, 9, 1, 7, 2, 6])
    prefix_starts = torch.tensor([0, 0, 0, 0, 14, 14])
    prefix_lengths = torch.tensor([0, 4, 4, 0, 7, 7])
    segments = Segments(lengths, prefix_starts, prefix_lengths, CPU)
    positions = torch.cat([torch.arange(start, start + n) for start, n in zip(prefix_lengths, lengths, strict=True)])
    marks = torch.eye(len(positions))[:, None]

    def seen_by_each(attend):
        return attend(None, 0 * marks, marks, marks, AttentionRule(1.0, None, None))[:, 0] > 0

    same_chunk = positions[:, None] // size == positions // size
    assert torch.equal(seen_by_each(segments.in_chunks(size)), seen_by_each(segments) & same_chunk)


def test_llama4_over_several_chunks_equals_transformers_under_ulysses(pool):
    folder = llama4(attention_chunk_size=5, num_experts_per_tok=2)
    batch = whole(random_batch())
    outputs, _, gradients = plain_update(folder, batch)
    actor = start_actor(pool(2), folder, sequence_parallel=2)
    assert_equal(actor.backward(batch).tokens["log_probs"], outputs["log_probs"], 1e-4)
    trained = actor.gradients()[0]
    assert relative_error(trained, {name: gradients[name] for name in trained}) < 1e-4


def dynamic_llama():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    return written(SIZES | {"model_type": "llama", "max_position_embeddings": 12, "rope_parameters": rope})


BY_LENGTH = {"longrope": lambda: phi3(original_max_position_embeddings=12), "dynamic": dynamic_llama}


@pytest.mark.parametrize("kind", BY_LENGTH)
def test_every_sample_gets_the_frequencies_of_the_runs_longest_sequence(pool, kind):
    folder = BY_LENGTH[kind]()
    batch = random_batch()
    model = plain_model(folder)
    expected = []
    with torch.no_grad():
        for group, response in zip(batch.groups, batch.split(batch.response_ids), strict=True):
            prompt = batch.prompts()[group]
            ids = torch.cat([prompt, response, torch.zeros(30)]).long()[:30]
            log_probs = model(ids[None]).logits[0, len(prompt) - 1 :, :VOCABULARY].log_softmax(1)
            expected.append(log_probs[range(len(response)), response.long()])
    expected = torch.cat(expected) * batch.mask
    assert (plain_outputs(plain_model(folder), batch, VOCABULARY)["log_probs"] - expected).abs().max() > 0.01

    actor = start_actor(pool(2), folder, longest=30, sequence_parallel=2)
    assert_equal(actor.log_probs(batch).tokens["log_probs"], expected, 1e-4)
    short = batch.select([4])
    assert_equal(actor.log_probs(short).tokens["log_probs"], expected[batch.token_indices([4])], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", "vllm"])
@pytest.mark.parametrize("kind", BY_LENGTH)
def test_the_engines_take_the_same_frequencies(pool, tmp_path, messages, kind, engine):
    folder = BY_LENGTH[kind]()
    assert_trains(pool_for(pool, folder, engine), tmp_path, folder, engine)
    assert "Rotary scaling: sequences can exceed 12 tokens" in messages.text


def test_a_wrapper_without_support_for_images_names_the_row_that_has_one(tmp_path):
    rows = toy_rows(8)
    rows[2]["images"] = ["cat.png"]
    changes = {"A.model.path": str(gemma3()), "data.train_files": write_rows(tmp_path / "images.jsonl", rows)}
    with pytest.raises(InputError, match=r"images\.jsonl.*the row has an image, but"):
        train(None, toy_settings(tmp_path, changes | {"trainer.dry_run": True}))


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    folder = shutil.copytree(gemma3(), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }}</s>"}))
    _, tokenizer = policy_and_tokenizer(load_config(toy_settings(tmp_path, {"A.model.path": str(folder)})))
    assert tokenizer.render([{"role": "user", "content": "Why?"}]) == "Q: Why?</s>"


def test_outdated_code_beside_a_checkpoint_is_not_run():
    assert admit(ModelSource(str(moonlight()), trust_remote_code=True)) is None  # the files that it names do not exist


@pytest.mark.slow
@pytest.mark.parametrize("model", [gemma4_shared, llama4, gpt_oss])
def test_lora_a_critic_resuming_and_the_merger(pool, tmp_path, model):
    changes = {
        "A.model.lora_rank": 4,
        "algorithm.adv_estimator": "gae",
        "critic.model.path": str(model()),
        "A.actor.ulysses_sequence_parallel_size": 2,
        "A.actor.checkpoint.save_contents": ["model", "optimizer", "hf_model"],
    }
    checkpoint = assert_trains(pool(2), tmp_path, model(), "transformers", changes)
    for role in ("actor", "critic"):
        assert (
            model_merger.main(["merge", f"--local_dir={checkpoint.parent / role}", f"--target_dir={tmp_path / role}"])
            == 0
        )
    assert_equal(plain_model(tmp_path / "actor").state_dict(), plain_model(checkpoint / "huggingface").state_dict())
    assert json.loads((tmp_path / "critic/config.json").read_text())["architectures"][0].endswith("TokenClassification")
    more = changes | {"A.model.path": str(model()), "A.rollout.name": "hf", "trainer.total_training_steps": 3}
    assert list(train(pool(2), toy_settings(tmp_path, more))) == [3]


def test_a_users_overrides_for_vllm_keep_what_they_do_not_name():
    source = ModelSource(str(llama4()))
    before = source.config().text_config
    users = {"text_config": {"rope_parameters": {"rope_theta": 7.0}}}
    found = config_overrides(source, 64, users)(transformers.AutoConfig.from_pretrained(llama4())).text_config
    assert len(before.rope_parameters) > 1
    assert found.rope_parameters == before.rope_parameters | {"rope_theta": 7.0}
    assert found.hidden_size == before.hidden_size


def attention_in_one_piece(query, key, value, segments, rule):
    """Like a GPU's kernel, it does not break a graph."""

    def places(rows, offsets):
        """Each row's segment, and its distance from that segment's end."""
        indices = torch.arange(len(rows))
        segment = torch.bucketize(indices, offsets[1:].long(), right=True)
        return segment, indices - offsets[1:][segment]

    query_segments, query_positions = places(query, segments.query_offsets)
    key_segments, key_positions = places(key, segments.key_offsets)
    visible = attention.visible_keys(query_positions[:, None], key_positions, rule)
    visible &= query_segments[:, None] == key_segments
    by_head = [part.transpose(0, 1)[None] for part in (query, key, value)]
    return attention.masked_attention(*by_head, visible, rule)[0].transpose(0, 1)


def gemma4_with_wide_heads():
    """As published: only the full-attention layers break the graph."""
    return gemma4_shared(head_dim=256, global_head_dim=512)


@pytest.mark.slow
@pytest.mark.parametrize("model", [gemma4_with_wide_heads, llama4, gpt_oss, moonlight])
def test_recomputed_blocks_run_the_graphs_that_were_traced_for_them(monkeypatch, model):
    """As on a GPU, but without generating code."""

    def kernel_for(query, rule):
        return attention.by_segment if query.shape[-1] > attention.WIDEST_FLASH_HEAD else attention_in_one_piece

    def traced_forward(_, block):
        return torch.compile(type(block).forward, dynamic=True, backend="aot_eager_decomp_partition")

    monkeypatch.setattr(attention, "kernel_for", kernel_for)
    monkeypatch.setattr(blocks, "fast_forward", traced_forward)
    configure_compiler()
    plain = plain_model(model())
    ours = ModelSource(str(model())).skeleton()
    ours.load_state_dict(plain.state_dict(keep_vars=True), assign=True)
    blocks.arrange_blocks(ours, ModelPlan(compile=True, recomputed_layers=99))
    batch = random_batch()

    def gradients(outputs):
        plain.zero_grad()
        with torch.compiler.set_stance("fail_on_recompile"):
            outputs["log_probs"].sum().backward()
        return {name: parameter.grad for name, parameter in plain.named_parameters() if parameter.grad is not None}

    traced = gradients(PackedModel(ours, LanguageHead(LogitRule.of(ours, VOCABULARY)))(pack(batch, CPU)))
    assert relative_error(traced, gradients(plain_outputs(plain, batch, VOCABULARY))) < 1e-4


PUBLISHED_SIZES = {
    "gemma3": {"text_config": {"num_hidden_layers": 62, "hidden_size": 5376, "num_attention_heads": 32}},
    "gemma4": {
        "text_config": {"num_hidden_layers": 42, "num_kv_shared_layers": 18},
        "vision_config": {},
        "audio_config": {},
    },
    "gemma4_text": {"num_hidden_layers": 60, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
    "mistral3": {},
    "llama4": {},
    "gpt_oss": {},
    "deepseek_v3": {},
    "glm4_moe_lite": {},
    "qwen3_next": {},
    "qwen3_5_moe": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", PUBLISHED_SIZES)
def test_configs_of_full_size_are_packed_and_measured_without_weights(tmp_path, family):
    transformers.AutoConfig.for_model(family, **PUBLISHED_SIZES[family]).save_pretrained(tmp_path)
    source = ModelSource(str(tmp_path))
    assert admit(source) is None
    assert source.shape(LOGITS).parameters > 1e9
