"""Whole runs on the real SGLang. tests/test_verl_launches.py has those with tools and images."""

import pytest
from test_async_runs import (
    KEEPING_MODELS,
    MODES,
    UNEVEN,
    assert_log_probs_are_those_of_their_versions,
    train_and_keep_samples,
)
from test_recipes import commands, folder, smaller  # noqa: F401

from support.features import REWARD
from support.models import tiny
from support.runs import column, toy_settings, train
from support.sglang import sglang_python
from verl_like.commands.cli import parse_settings

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", MODES)
def test_asynchronous_tokens_have_the_log_probs_of_their_versions(pool, tmp_path, mode):
    engine = {"A.rollout.name": "sglang", "A.rollout.sglang_python": sglang_python()}
    settings = toy_settings(tmp_path, MODES[mode] | UNEVEN | KEEPING_MODELS | engine, REWARD)
    _, by_step = train_and_keep_samples(pool(1), settings)
    samples = [sample for of_step in by_step.values() for sample in of_step]
    assert len({span.version for sample in samples for span in sample.versions}) > 1
    assert_log_probs_are_those_of_their_versions(settings, tmp_path, samples)


def test_the_recipe_trains_an_adapter_and_the_engine_follows(pool, folder, monkeypatch, messages):  # noqa: F811
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SGLANG_PYTHON", sglang_python())
    changes = f"""
        actor_rollout_ref.model.path={tiny()} actor_rollout_ref.model.lora_rank=4 actor_rollout_ref.actor.optim.lr=1e-2
        actor_rollout_ref.rollout.calculate_log_probs=true trainer.total_training_steps=4
    """.split()
    (arguments,) = commands(folder, "sglang", *smaller(folder), *changes)
    steps = train(pool(1), parse_settings(arguments))
    assert "Engine: SGLang" in messages.text
    assert column(steps, "actor/kl_loss")[-1] > 1e-4  # the policy has left the base model
    assert max(column(steps, "training/rollout_probs_diff_max")) < 1e-5
