"""Each recipe, scaled down. A stand-in for `python` reports what a recipe would run, and that runs on shared ranks."""

import json
import os
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from support.models import tiny, tiny_caller
from support.runs import REWARD, ROOT, column, fine_tune, train, write_rows
from support.vision import tiny_vlm
from verl_like.commands.cli import parse_settings
from verl_like.config.sft import SFT
from verl_like.errors import InputError

A = "actor_rollout_ref"
WITH_OWN_TESTS = {"sft_then_rl", "fp8", "quickstart", "judge", "sglang"}
STAND_IN = f"""#!{sys.executable}
import json, os, sys
if sys.argv[1] != "-m":
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
print(json.dumps(sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    (folder / "python").write_text(STAND_IN)
    (folder / "python").chmod(0o755)
    (folder / "reward.py").write_text(REWARD)
    problems = write_rows(
        folder / "problems.jsonl", [{"question": f"1 + {n}?", "answer": f"So\n#### {n + 1}"} for n in range(6)]
    )
    subprocess.run(
        [sys.executable, ROOT / "examples/gsm8k.py", folder / "gsm8k", "--train", problems, "--test", problems],
        check=True,
    )
    return folder


def output_of(folder, name, *arguments, run="quickstart"):
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "DATA": "gsm8k", "SFT_DIR": "sft", "RUN": run}
    environment["TEACHER"] = str(tiny("llama"))
    done = subprocess.run(
        [ROOT / f"recipes/{name}.sh", *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return done.stdout


def commands(folder, name, *arguments, **options):
    return [json.loads(line)[1:] for line in output_of(folder, name, *arguments, **options).splitlines()]


def smaller(folder):
    return f"""
        data.train_batch_size=2 data.gen_batch_size=2 data.val_max_samples=2 data.max_response_length=48
        {A}.rollout.n=2
        {A}.actor.ppo_mini_batch_size=1 {A}.actor.fsdp_config.dtype=float32
        custom_reward_function.path={folder}/reward.py
        trainer.total_training_steps=2 trainer.val_before_train=false trainer.save_freq=-1 trainer.resume_mode=disable
    """.split()


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("recipes/*.sh")} - WITH_OWN_TESTS))
def test_a_recipe_trains(pool, folder, monkeypatch, name):
    monkeypatch.chdir(folder)
    model = {"vision": tiny_vlm, "tools": tiny_caller}.get(name, tiny)()
    (arguments,) = commands(folder, name, *smaller(folder), f"{A}.model.path={model}", "data.max_prompt_length=900")
    steps = train(pool(1), parse_settings(arguments))
    assert len(column(steps, "actor/grad_norm")) == 2
    assert any(metric.startswith("val-core") for metric in steps[2])
    assert ("tools/calc_gsm8k_reward/calls" in steps[1]) == (name == "tools")


def test_the_quick_start_leaves_a_model_its_answers_and_a_plot(pool, folder, monkeypatch):
    monkeypatch.chdir(folder)
    changes = [f"{A}.model.path={tiny()}", "data.max_prompt_length=99", "data.val_max_samples=4"]
    (arguments,) = commands(folder, "quickstart", *changes, "trainer.total_training_steps=1", run="left")
    train(pool(1), parse_settings(arguments))
    printed = output_of(folder, "quickstart", run="left")
    assert (printed.count("before, score"), printed.count("after,  score")) == (4, 4)
    assert '["trainer.plot", "left", "--output", "left/curves.png"]' in printed
    model = printed.split()[-1]
    assert (folder / model / "model.safetensors").exists()
    chat = [{"role": "user", "content": "Hi"}]
    rendered = AutoTokenizer.from_pretrained(model).apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    assert rendered == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_sft_is_followed_by_rl(pool, folder, monkeypatch):
    monkeypatch.chdir(folder)
    first, second = commands(
        folder,
        "sft_then_rl",
        f"model.path={tiny()}",
        "data.train_batch_size=3",
        "optim.lr=1e-3",
        "--",
        *smaller(folder),
    )
    losses = column(fine_tune(pool(1), parse_settings(first, None, SFT)), "val/loss")
    assert losses[1] < losses[0]
    assert len(train(pool(1), parse_settings(second))) == 2


def test_8_bit_rollout_is_planned_for_a_gpu_and_refused_on_a_cpu(folder, monkeypatch, messages):
    monkeypatch.chdir(folder)
    (arguments,) = commands(folder, "fp8", *smaller(folder), f"{A}.model.path={tiny()}", "trainer.dry_run=true")
    train(None, parse_settings([*arguments, "trainer.device=cuda", "trainer.device_memory_gb=80"]))
    assert "Rollout: vllm in fp8" in messages.text
    for changes, message in (
        (["trainer.device=cpu"], "vLLM"),
        ([f"{A}.model.path={tiny_vlm()}"], "vision models are not supported in 8 bits"),
        ([f"{A}.model.path={tiny('qwen3_moe')}", f"{A}.rollout.quantization=int8"], "covers only dense layers"),
    ):
        with pytest.raises(InputError, match=message):
            train(None, parse_settings([*arguments, *changes]))
