"""What distillation refuses or reports at the start, and what it asks of the planner."""

import json
import re
import shutil

import pytest

from support.distillation import (
    LOSS,
    TEACHERS,
    one_teacher,
    settings_of,
    taught_rows,
    text_teacher_of_a_vlm,
    three_teachers,
    wide_teacher,
)
from support.models import tiny, tiny_caller
from support.runs import write_rows
from support.vision import pictured_rows, tiny_vlm
from verl_like.config import load_config
from verl_like.config.sft import load_sft_config
from verl_like.errors import InputError
from verl_like.planning.plan import GIB, Hardware
from verl_like.trainer.ppo_job import PpoJob

STOCK = f"{TEACHERS}.teacher_model"


def job_of(folder, changes, rows=None):
    return PpoJob(load_config(settings_of(folder, changes, rows)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "needs distillation.teacher_models.teacher_model.model_path"),
        ({f"{STOCK}.inference.name": "vllm"}, "teacher_model needs a model_path; or a prompt_key"),
        ({f"{STOCK}.modelpath": "t"}, "teacher_model.modelpath=t: Extra inputs"),
        (
            {f"{STOCK}.model_path": "t", f"{TEACHERS}.b": {"model_path": "t", "key": "b"}},
            "teacher_model.key is not set",
        ),
        ({f"{TEACHERS}.{name}": {"model_path": "t", "key": "x"} for name in "ab"}, "2 entries .* have the key 'x'"),
        ({f"{STOCK}.model_path": "t", f"{LOSS}.loss_mode": "k1"}, "k1 needs use_policy_gradient=true"),
        (
            {f"{STOCK}.model_path": "t", LOSS: {"loss_mode": "reverse_kl", "use_policy_gradient": True}},
            "exact gradient",
        ),
        ({f"{STOCK}.model_path": "t", f"{LOSS}.policy_loss_mode": "gspo"}, "policy_loss_mode=gspo: it should be"),
        ({f"{STOCK}.prompt_key": "p", "A.rollout.agent.agent_loop_config_path": "a.yaml"}, "prompts of their own"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_config(settings_of(tmp_path, changes))


def test_fine_tuning_refuses_a_teacher():
    with pytest.raises(InputError, match=r"distillation.enabled=True: it belongs to reinforcement learning"):
        load_sft_config({"model.path": "m", "data.train_files": "f", "distillation.enabled": True})


def test_every_key_without_effect_is_named(tmp_path, messages):
    unread = {
        "distillation.nnodes": 1,
        "distillation.n_gpus_per_node": 4,
        f"{STOCK}.key": "a",
        f"{STOCK}.num_replicas": 1,
        f"{STOCK}.inference.max_model_len": 99,
        f"{LOSS}.topk": 64,
        f"{LOSS}.log_prob_min_clamp": -10,
        f"{LOSS}.clip_ratio_high": 0.3,
        f"{LOSS}.distillation_loss_coef": 2,
        "actor_rollout_ref.actor.use_kl_loss": True,
        "algorithm.use_kl_in_reward": True,
        "critic.enable": True,
    }
    config = load_config(settings_of(tmp_path, unread | {f"{STOCK}.model_path": "t"}))
    named = ", ".join(re.findall(r"No effect: (.*?) \(", messages.text)).split(", ")
    assert set(unread) <= set(named)
    assert not config.uses_critic
    assert not config.uses_reference


def test_while_it_is_off_any_of_its_keys_is_accepted_and_reported(tmp_path, messages):
    config = load_config(settings_of(tmp_path, {"distillation.enabled": False, f"{LOSS}.of_a_later_verl": 1}))
    assert config.learns_from_rewards
    assert "No effect: distillation.<any key> (distillation.enabled is not true)" in messages.text


def test_a_teachers_key_is_no_secret(tmp_path):
    config = load_config(settings_of(tmp_path, {f"{TEACHERS}.a": {"model_path": "t", "key": "openai/gsm8k"}}))
    assert config.recorded()["distillation"]["teacher_models"]["a"]["key"] == ["openai/gsm8k"]


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path):
    swapped = shutil.copytree(tiny(), tmp_path / "swapped")
    stored = json.loads((swapped / "tokenizer.json").read_text())
    ids = stored["model"]["vocab"]
    ids["x"], ids["y"] = ids["y"], ids["x"]
    (swapped / "tokenizer.json").write_text(json.dumps(stored))
    for teacher, difference in (
        (swapped, "is 'x' to the actor, and 'y' to the teacher"),
        (tiny_caller(), "is no token to the actor"),
        (tiny(vocab_size=256), "its output layer has only 256 rows"),
    ):
        with pytest.raises(InputError, match=f"teacher_model.model_path=.* another vocabulary .*{difference}"):
            job_of(tmp_path, {f"{STOCK}.model_path": str(teacher)})


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ({"data_source": "new"}, "line 2: no teacher has the key 'new'.* are 'source/0', 'source/1', 'other'"),
        ({"hinted": None}, "narrow.prompt_key=hinted: .*line 2: the column 'hinted' is missing or null"),
        ({"hinted": " "}, "line 2: the column 'hinted' is empty"),
        ({"hinted": "b" * 2050}, r"can reach 20\d\d tokens, and .*narrow.model_path has 2048 positions"),
    ],
)
def test_a_row_that_cannot_be_taught_is_refused(tmp_path, cell, message):
    rows = taught_rows()
    rows[1] |= cell
    with pytest.raises(InputError, match=message):
        job_of(tmp_path, three_teachers() | {"data.train_files": write_rows(tmp_path / "rows.jsonl", rows)})


def test_any_column_can_choose_the_teacher(tmp_path, messages):
    rows = [row | {"level": index % 2} for index, row in enumerate(taught_rows())]
    teachers = {f"{TEACHERS}.level{level}": {"model_path": wide_teacher(), "key": level} for level in range(3)}
    job = job_of(tmp_path, teachers | {"distillation.teacher_key": "level", f"{STOCK}.inference.name": "vllm"}, rows)
    prompts = [job.train[row] for row in range(4)]
    assert [job._teachers.index_for(prompt) for prompt in prompts] == [p.record.columns["level"] for p in prompts]
    assert "level2 has no row to teach" in messages.text


def test_images_need_a_teacher_that_makes_the_same_tokens_of_them(tmp_path):
    other = shutil.copytree(tiny_vlm(), tmp_path / "other")
    (path,) = other.glob("*processor_config.json")
    path.write_text(re.sub(r'"merge_size": \d+', '"merge_size": 1', path.read_text()))
    changes = {"A.model.path": str(tiny_vlm()), "data.max_prompt_length": 200, f"{STOCK}.model_path": str(other)}
    with pytest.raises(InputError, match=r"has an image, but .*teacher_model makes other tokens of it.*merge_size=1"):
        job_of(tmp_path, changes, pictured_rows(tmp_path))
    with pytest.raises(InputError, match=r"has an image, but .*teacher_model takes only text"):
        job_of(tmp_path, changes | {f"{STOCK}.model_path": text_teacher_of_a_vlm()}, pictured_rows(tmp_path))


def test_a_missing_teacher_is_named_by_its_key(tmp_path):
    with pytest.raises(InputError, match=r"teacher_model\.model_path=/no/teacher: there is no such folder"):
        job_of(tmp_path, {f"{STOCK}.model_path": "/no/teacher"})


def test_validation_still_needs_a_reward(tmp_path):
    with pytest.raises(InputError, match=r"val.jsonl, line 1: there is no built-in scorer"):
        job_of(tmp_path, one_teacher() | {"trainer.val_before_train": True})


def test_the_planner_counts_the_teachers_and_what_the_update_holds_of_them(tmp_path):
    hardware = Hardware("cuda", "GPU", 1, 2, 80 * GIB, 1024 * GIB, has_bfloat16=True, has_vllm=False)
    sampled, exact = (
        job_of(tmp_path, three_teachers() | {f"{LOSS}.loss_mode": mode}).plan(hardware) for mode in ("k3", "forward_kl")
    )
    assert list(exact.models) == ["actor", "teacher wide", "teacher narrow"]
    assert "the teacher wide's forward pass" in exact.peaks
    assert exact.peaks["the actor's update"] > sampled.peaks["the actor's update"] + GIB
    assert exact.host_bytes > sampled.host_bytes
