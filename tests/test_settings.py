"""The command line, the settings, and what is refused before a model loads."""

import subprocess
import sys

import pytest

from support.models import tiny
from support.runs import ROOT, toy_settings, train
from support.settings import load
from verl_like.errors import InputError

A = "actor_rollout_ref"


@pytest.mark.parametrize("text", ["[console,file]", '["console","file"]', "['console', 'file']"])
def test_lists_in_every_spelling(text):
    assert load(f"trainer.logger={text}").trainer.logger == ("console", "file")


def test_prefixes_spellings_and_repeats():
    config = load(
        f"{A}.actor.optim.clip_grad=3",
        f"+{A}.actor.grad_clip=2",
        "++data.train_files=[~/a.parquet,~/b.parquet]",
        "data.val_files=~/my data/ü,1.parquet",
        "trainer.logger=console",
        "trainer.experiment_name=1.50-7b",
        "trainer.save_freq=5",
        "~trainer.save_freq",
        f"{A}.actor.clip_ratio=0.3",
        "critic.optim.lr=${actor_rollout_ref.actor.optim.lr}",
        "+data.apply_chat_template_kwargs={enable_thinking: false}",
    )
    assert (config.actor.optim.clip_grad, config.actor.clip_ratio_high, config.critic.optim.lr) == (2, 0.3, 1e-6)
    assert (config.data.train_files, config.data.val_files) == (
        ("~/a.parquet", "~/b.parquet"),
        ("~/my data/ü,1.parquet",),
    )
    assert (config.trainer.experiment_name, config.trainer.save_freq) == ("1.50-7b", -1)
    assert config.data.apply_chat_template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (f"{A}.actor.use_kl_los=true", f"The nearest one is {A}.actor.use_kl_loss"),
        ("+data.train_batch_sise=4", "The nearest one is data.train_batch_size"),
        ("data.train_batch_size=many", "data.train_batch_size=many: it should be a valid integer"),
        ("data.train_batch_size=0", "greater than or equal to 1"),
        (f"{A}.actor.optim.lr=nan", "finite"),
        (f"{A}.actor.ppo_mini_batch_size=2000", "exceeds data.train_batch_size=1024"),
        (f"{A}.actor.strategy=veomni", "always uses FSDP2"),
        (f"{A}.rollout=1", "is a group of settings"),
        ("trainer.resume_from_path=run/global_step_3", "resume_mode=resume_path"),
        ("trainer.forward_env=[NO_SUCH_VARIABLE]", "not set in this shell"),
        ("+ray_kwargs.ray_init.runtime_env.env_vars.CUDA_VISIBLE_DEVICES=0", "is set per worker"),
        ("critic.optim.lr=${no.such.key}", "no.such.key"),
        ("trainer.logger=[console", "cannot be read"),
        ("verbose", "not of the form KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(argument, message):
    with pytest.raises(InputError, match=message):
        load(argument)


def test_keys_without_effect_are_listed_once(messages):
    load(f"{A}.model.use_remove_padding=True", "critic.model.use_remove_padding=False")
    assert messages.messages == [
        f"No effect: {A}.model.use_remove_padding, critic.model.use_remove_padding (sequences are always packed)."
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.train_batch_size": 9}, "only 8 usable rows. Use 1 to 8"),
        ({"A.model.path": "/no/model"}, "there is no such folder"),
        ({"data.max_response_length": 4096}, "has 2048 positions"),
        (
            {"reward.custom_reward_function.path": None},
            r"line 1: there is no built-in scorer for the data source 'toy'",
        ),
        (
            {"A.actor.ulysses_sequence_parallel_size": 3, "trainer.n_gpus_per_node": 3},
            "cannot split the model's 4 attention heads",
        ),
    ],
)
def test_a_dry_run_refuses_what_a_run_would(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train(None, toy_settings(tmp_path, changes | {"trainer.dry_run": True}))


def test_a_dry_run_prints_the_plan_without_weights_and_writes_nothing(tmp_path, messages):
    (tmp_path / "model").mkdir()
    for path in tiny().glob("*.j*"):
        (tmp_path / "model" / path.name).symlink_to(path)
    changes = {
        "A.model.path": str(tmp_path / "model"),
        "trainer.dry_run": True,
        "A.actor.ulysses_sequence_parallel_size": 8,
    }
    gpus = {"trainer": {"device": "cuda", "nnodes": 2, "n_gpus_per_node": 1, "device_memory_gb": 80}}
    assert train(None, toy_settings(tmp_path, changes | gpus)) == {}
    for text in (
        "2 node(s) x 1",
        "4 prompts x 4 = 16 responses",
        "Estimated peak",
        "does not divide 2 device(s); using 2",
    ):
        assert text in messages.text
    assert not (tmp_path / "run").exists()


def test_the_settings_reference_is_up_to_date():
    made = subprocess.run(
        [sys.executable, ROOT / "scripts/settings_reference.py"], capture_output=True, text=True, check=True
    )
    assert made.stdout == (ROOT / "docs/settings.md").read_text(), (
        "Run: python scripts/settings_reference.py > docs/settings.md"
    )
