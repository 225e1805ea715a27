"""Hugging Face folders, from `hf_model` and from the merger."""

import json
import os
import shutil

import pytest
import torch
import transformers

from support.batches import assert_equal, random_batch
from support.models import EOS, STOP, VOCABULARY, tiny
from support.runs import column, fine_tune, toy_settings, train, write_rows
from support.workers import inside, start_actor
from verl_like.commands import model_merger
from verl_like.errors import InputError, RunError
from verl_like.models import export
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.models.weights import open_weights

TEMPLATE = "{% for m in messages %}Q: {{ m.content }}{% endfor %} A:"
EVERYTHING = {"trainer.save_freq": 2, "A.actor.checkpoint.save_contents": ["model", "optimizer", "hf_model"]}


def merge(folder, target, *options):
    return model_merger.main(
        ["merge", "--backend", "fsdp", f"--local_dir={folder}", f"--target_dir={target}", *options]
    )


@pytest.mark.parametrize(("family", "ranks"), [("qwen2", 2), ("llama", 1), ("qwen3_moe", 2)])
def test_exports_give_the_trainers_log_probs_and_keep_the_side_files(pool, tmp_path, monkeypatch, family, ranks):
    ranks, checkpoint = pool(ranks), tmp_path / "run/global_step_2/actor"
    train(
        ranks,
        toy_settings(tmp_path, EVERYTHING | {"A.model": {"path": str(tiny(family)), "custom_chat_template": TEMPLATE}}),
    )
    monkeypatch.setattr(export, "SHARD_BYTES", 300_000)
    merge(checkpoint, tmp_path / "merged")
    assert (tmp_path / "merged/model.safetensors.index.json").exists()
    actor, batch = start_actor(ranks, tiny(family)), random_batch()
    untrained = actor.log_probs(batch).tokens
    actor.load(checkpoint, ["model"])
    trained = actor.log_probs(batch).tokens
    assert (trained["log_probs"] - untrained["log_probs"]).abs().max() > 0.01
    for folder in (checkpoint / "huggingface", tmp_path / "merged"):
        model = plain_model(folder)
        assert_equal(plain_outputs(model, batch, VOCABULARY), trained)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "qwen2")
        assert model.generation_config.eos_token_id == [EOS, STOP]
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    assert model_merger.main(["test", f"--local_dir={checkpoint}", f"--test_hf_dir={checkpoint}/huggingface"]) == 0
    with pytest.raises(RunError, match="differs from the checkpoint"):
        model_merger.main(["test", f"--local_dir={checkpoint}", f"--test_hf_dir={tiny(family)}"])
    with pytest.raises(InputError, match="holds a model already"):
        merge(checkpoint, tmp_path / "merged")


def test_the_merger_finds_the_actor_in_a_checkpoint_or_a_run(pool, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"question": "a", "answer": "b"}])
    settings = {"model.path": str(tiny()), "data.train_files": pairs, "data.train_batch_size": 1, "optim.lr": 0.01}
    run = tmp_path / "run"
    fine_tune(pool(1), settings | {"trainer": {"default_local_dir": str(run), "total_epochs": 10, "save_freq": 9}})
    for number, (given, step) in enumerate([("global_step_9", 9), (".", 10), ("global_step_9/actor/huggingface", 9)]):
        merge(run / given, tmp_path / str(number), "--trust_remote_code")
        expected = plain_model(run / f"global_step_{step}/actor/huggingface").state_dict()
        assert_equal(plain_model(tmp_path / str(number)).state_dict(), expected, 0)


def test_verls_older_merger_options_and_what_is_no_checkpoint(tmp_path):
    torch.save(plain_model(tiny()).state_dict(), tmp_path / "model_world_size_1_rank_0.pt")
    with pytest.raises(InputError, match="--hf_model_path"):
        merge(tmp_path, tmp_path / "merged")
    model_merger.main([f"--local_dir={tmp_path}", f"--target_dir={tmp_path}/merged", f"--hf_model_path={tiny()}"])
    assert_equal(plain_model(tmp_path / "merged").state_dict(), plain_model(tiny()).state_dict(), 0)
    for folder, options, message in (
        (tmp_path / "merged", [], "a Hugging Face folder already"),
        (tmp_path / "gone", [], "is no folder"),
        (tmp_path, ["--backend=megatron"], "Megatron"),
    ):
        with pytest.raises(InputError, match=message):
            merge(folder, tmp_path / "other", *options)


def test_a_critic_exports_and_the_declared_type_is_the_tensors(pool, tmp_path):
    train(pool(1), toy_settings(tmp_path, EVERYTHING | {"algorithm.adv_estimator": "gae"}))
    merge(tmp_path / "run/global_step_2/critic", tmp_path / "critic", "--is-value-model", "--dtype=bfloat16")
    model, report = transformers.AutoModelForTokenClassification.from_pretrained(
        tmp_path / "critic", output_loading_info=True
    )
    assert not any(report.values())
    assert model.score.weight.shape[0] == 1
    assert json.loads((tmp_path / "critic/config.json").read_text())["dtype"] == "bfloat16"
    assert {tensor.get_dtype() for tensor in open_weights([tmp_path / "critic/model.safetensors"]).values()} == {"BF16"}


@pytest.mark.slow
def test_vllm_loads_an_export_with_the_trainers_log_probs(needs_vllm, pool, tmp_path):
    from verl_like.controller import ResourcePool

    train(pool(2), toy_settings(tmp_path, EVERYTHING))
    folder, ids = tmp_path / "merged", list(range(20, 40))
    merge(tmp_path / "run/global_step_2/actor", folder)

    def stock_vllm(rank):
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", TORCHDYNAMO_DISABLE="1", VLLM_NO_USAGE_STATS="1")
        from vllm import LLM, SamplingParams

        options = {"distributed_executor_backend": "external_launcher", "seed": 0, "gpu_memory_utilization": 0.01}
        llm = LLM(
            str(folder), dtype="float32", enforce_eager=True, max_model_len=64, kv_cache_memory_bytes=2**24, **options
        )
        (output,) = llm.generate(
            {"prompt_token_ids": ids}, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False
        )
        return [found[token].logprob for found, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]

    with ResourcePool("cpu", 1, 1) as ranks:
        (found,) = inside(ranks, stock_vllm)
    expected = plain_model(folder)(torch.tensor([ids])).logits[0].log_softmax(-1)[range(19), ids[1:]]
    assert_equal(torch.tensor(found), expected, 1e-4)


@pytest.mark.parametrize(("ranks", "shard_size"), [(1, 1), (2, 2), pytest.param(3, 3, marks=pytest.mark.slow), (2, 1)])
def test_per_rank_files_of_dtensors_are_joined(pool, tmp_path, ranks, shard_size):
    def save_as_verl_does(rank):
        name = f"model_world_size_{rank.world_size}_rank_{rank.index}.pt"
        torch.save(rank.roles["actor"].model.model.state_dict(), tmp_path / name)

    ranks = pool(ranks)
    start_actor(ranks, tiny(), shard_size=shard_size)
    inside(ranks, save_as_verl_does)
    (tmp_path / "huggingface").symlink_to(tiny())
    merge(tmp_path, tmp_path / "merged")
    assert_equal(plain_model(tmp_path / "merged").state_dict(), plain_model(tiny()).state_dict(), 0)


def test_a_per_rank_file_runs_no_pickled_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"weight": Trap()}, tmp_path / "model_world_size_1_rank_0.pt")
    (tmp_path / "huggingface").symlink_to(tiny())
    with pytest.raises(InputError, match="mkdir, which a checkpoint has no use for"):
        merge(tmp_path, tmp_path / "merged")
    assert not (tmp_path / "sprung").exists()


def test_a_routers_stored_bias_reaches_the_engine_and_both_exports(pool, tmp_path):
    """It is a buffer, which `named_parameters` leaves out."""
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    folder = shutil.copytree(tiny("glm4_moe", **sizes), tmp_path / "model")
    model, bias = plain_model(folder), torch.tensor([1.001, -1.0, 1.0, -1.0])
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(bias)
    model.save_pretrained(folder)
    changes = {
        "A.model.path": str(folder),
        "A.actor.checkpoint.save_contents": ["model", "hf_model"],
        "trainer.save_freq": 2,
    }
    steps = train(pool(2), toy_settings(tmp_path, changes))
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < 1e-5
    actor = tmp_path / "run/global_step_2/actor"
    model_merger.merge(actor, tmp_path / "merged", "bfloat16")
    for exported in (actor / "huggingface", tmp_path / "merged"):
        assert torch.equal(plain_model(exported).model.layers[1].mlp.gate.e_score_correction_bias, bias)
