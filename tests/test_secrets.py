"""No secret reaches a file, a tracker or the console."""

import json
import logging
import shutil
import tempfile
from pathlib import Path

import pytest

from support.runs import Command, toy_settings, train
from verl_like.commands import evaluate
from verl_like.config import load_config
from verl_like.config.load import flatten
from verl_like.errors import InputError, RunError
from verl_like.tracking.hiding import hiding

MARK = "marked"
KWARGS = "reward.custom_reward_function.reward_kwargs"
ENVIRONMENT = {"PLAIN_NAME": f"{MARK}-1", "FORWARDED": f"{MARK}-2", "JUDGE_API_KEY": f"{MARK}-3"}
EVERY_PLACE = {
    f"+{KWARGS}.judge": "${oc.env:PLAIN_NAME}",
    f"+{KWARGS}.url": "https://judge.invalid/v1?a=${oc.env:PLAIN_NAME}",
    f"+{KWARGS}.expanded_by_the_shell": ENVIRONMENT["JUDGE_API_KEY"],
    f"+{KWARGS}.api_key": f"{MARK}-4",
    f"+{KWARGS}.headers": [{"Authorization": f"Basic {MARK}-5"}],
    f"+{KWARGS}.database": f"postgres://me:{MARK}-6@db.invalid/scores",
    f"+{KWARGS}.signed": f"https://judge.invalid/?access_token={MARK}-7&x=1",
    f"+{KWARGS}.openai_key": f"{MARK}-8",
    f"+{KWARGS}.copied": "${mine.password}",
    "+mine.password": f"{MARK}-9",
    "+mine.anything": ["${oc.env:PLAIN_NAME}"],
    "+data.apply_chat_template_kwargs.extra": "${oc.env:PLAIN_NAME}",
    "+actor_rollout_ref.rollout.engine_kwargs.vllm.hf_token": f"{MARK}-10",
    "+ray_kwargs.ray_init.runtime_env.env_vars.GIVEN": f"{MARK}-11",
    "trainer.forward_env": ["FORWARDED"],
}
# It needs the real values, and fails once in the way of an HTTP client, which quotes its request.
REWARD = """
import os

def compute_score(solution_str, ground_truth, judge, url, api_key, **others):
    given = (judge, api_key, os.environ["GIVEN"], os.environ["FORWARDED"])
    assert [value.split("-")[1] for value in given] == ["1", "4", "11", "2"]
    if ground_truth == 0:
        raise ConnectionError(f"401 for {url} with the key {api_key}")
    return len(solution_str) / 8
"""


@pytest.fixture
def environment(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def recorded(tmp_path, changes):
    return dict(flatten(load_config(toy_settings(tmp_path) | changes).recorded()))


def files_with_the_mark(folder):
    return [path for path in folder.rglob("*") if path.is_file() and f"{MARK}-".encode() in path.read_bytes()]


def test_no_secret_is_recorded_and_a_variable_keeps_its_name(tmp_path, environment):
    settings = recorded(tmp_path, EVERY_PLACE)
    assert MARK not in json.dumps(settings)
    assert settings[f"{KWARGS}.url"] == "https://judge.invalid/v1?a=${oc.env:PLAIN_NAME}"
    assert settings[f"{KWARGS}.expanded_by_the_shell"] == "${oc.env:JUDGE_API_KEY}"
    assert settings[f"{KWARGS}.database"] == "postgres://<hidden>@db.invalid/scores"


def test_a_variable_that_is_decoded_is_hidden_in_its_parts(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCOUNT", f'{{user: "{MARK}-1"}}')
    assert (
        recorded(tmp_path, {f"{KWARGS}.judge": "${oc.decode:${oc.env:ACCOUNT}}"})[f"{KWARGS}.judge.user"] == "<hidden>"
    )


def test_what_is_no_secret_is_recorded_as_it_is(tmp_path, monkeypatch):
    for name, value in {"RATE": "0.25", "NAME": "first-try", "ROOT": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    plain = {
        "data.prompt_key": "Question_Text",
        f"{KWARGS}.answer_key": "ground_truth_answer",
        f"{KWARGS}.eos_token": "<|im_end|>",
        f"{KWARGS}.max_tokens": 100000000,
        f"{KWARGS}.tokenizer": "Qwen/Qwen2.5-0.5B",
        f"{KWARGS}.url": "http://judge.invalid:8000/v1?model=a",
    }
    from_variables = {
        "actor_rollout_ref.actor.optim.lr": "${oc.env:RATE}",
        "trainer.experiment_name": "${oc.env:NAME}",
        f"{KWARGS}.table": "${oc.env:ROOT}/table.json",
    }
    settings = recorded(tmp_path, plain | from_variables)
    assert {key: settings[key] for key in plain} == plain
    assert [settings[key] for key in from_variables] == [0.25, "first-try", f"{tmp_path}/table.json"]


def test_messages_and_errors_lose_their_secrets(tmp_path, environment, messages):
    secrets = load_config(toy_settings(tmp_path) | EVERY_PLACE).secrets()
    with pytest.raises(RunError, match=r"^the key <hidden>$"), hiding(secrets):
        logging.getLogger("verl_like.test").warning("%s at 100%%", f"{MARK}-1 and {MARK}-11")
        raise RunError(f"the key {MARK}-4")
    assert messages.messages[-1] == "${oc.env:PLAIN_NAME} and <hidden> at 100%"
    with pytest.raises(InputError, match="train_batch_size") as refusal:
        load_config({"data.train_batch_size": "${oc.env:JUDGE_API_KEY}"})
    assert MARK not in str(refusal.value)


def test_a_resume_and_an_evaluation_show_no_secret_and_get_the_real_one(pool, tmp_path, environment, messages):
    reward = "def compute_score(solution_str, judge, api_key): return float(judge[-2:] + api_key[-2:] == '-1-4')"
    given = {key: EVERY_PLACE[key] for key in (f"+{KWARGS}.judge", f"+{KWARGS}.api_key")}
    settings = toy_settings(tmp_path, {"trainer.save_freq": 1, "trainer.total_training_steps": 1}, reward) | given
    ranks = pool(1)
    train(ranks, settings)
    assert files_with_the_mark(tmp_path) == []

    checkpoint = tmp_path / "run/global_step_1"
    with pytest.raises(InputError, match="api_key is a secret"):
        evaluate.main([str(checkpoint)], ranks)
    again = [f"{KWARGS}.api_key={MARK}-4", f"trainer.validation_data_dir={tmp_path}/dumps", "--samples=1"]
    evaluate.main([str(checkpoint), *again], ranks)
    assert {row["score"] for row in evaluate.read_dump(tmp_path / "dumps/1.jsonl")} == {1}

    state = json.loads((checkpoint / "state.json").read_text())  # as the first release wrote it
    kwargs = state["settings"]["reward"]["custom_reward_function"]["reward_kwargs"]
    kwargs |= {"judge": f"{MARK}-old", "api_key": f"{MARK}-older"}
    (checkpoint / "state.json").write_text(json.dumps(state))
    train(None, settings | {"trainer.dry_run": True, "trainer.total_training_steps": 2})
    assert "total_training_steps was 1, and is 2" in messages.text
    assert MARK not in messages.text


@pytest.mark.slow
def test_nothing_that_a_command_writes_or_prints_holds_a_secret(tmp_path):
    changes = {
        "reward.on_error": "skip",
        "trainer.save_freq": 1,
        "trainer.test_freq": 2,
        "trainer.log_val_generations": 2,
        "trainer.logger": ["console", "file", "tensorboard", "wandb"],
        "trainer.rollout_data_dir": str(tmp_path / "dumps"),
    }
    settings = toy_settings(tmp_path, changes, REWARD) | EVERY_PLACE
    settings[f"+{KWARGS}.headers"] = [EVERY_PLACE[f"+{KWARGS}.judge"]]
    temporary = Path(tempfile.mkdtemp())  # short, for Ray's sockets; its logs go there too
    home = {name: str(tmp_path / "home") for name in ("XDG_CACHE_HOME", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
    try:
        with Command.module(tmp_path, settings, environment=ENVIRONMENT | home | {"TMPDIR": str(temporary)}) as command:
            assert command.status() == 0, command.output
        assert "401 for https://judge.invalid/v1?a=${oc.env:PLAIN_NAME} with the key <hidden>" in command.output
        assert list(tmp_path.glob("wandb/*/*.wandb"))
        assert list(temporary.glob("ray/*/logs/raylet.out"))
        assert files_with_the_mark(tmp_path) + files_with_the_mark(temporary) == []
    finally:
        shutil.rmtree(temporary)
