"""The recipes for code and for a judge, scaled down, with their own rewards."""

import subprocess
import sys

import pytest
from test_recipes import A, commands, folder, smaller  # noqa: F401

from support.models import tiny, tiny_saying
from support.runs import ROOT, column, train, write_rows
from verl_like.commands.cli import parse_settings

pytestmark = pytest.mark.slow


def trained(pool, folder, name, *changes):  # noqa: F811
    sizes = [change for change in smaller(folder) if not change.startswith("custom_reward_function")]
    (arguments,) = commands(folder, name, *sizes, *changes)
    return train(pool(1), parse_settings(arguments))


def test_the_recipe_for_code_trains_on_prepared_problems(pool, folder, monkeypatch):  # noqa: F811
    monkeypatch.chdir(folder)
    problem = {"text": "Write one().", "test_setup_code": "want = 1", "test_list": ["assert one() == want"] * 2}
    problems = write_rows(folder / "mbpp.jsonl", [problem] * 4)
    prepare = [sys.executable, ROOT / "examples/mbpp.py", "mbpp", "--train", problems, "--test", problems]
    subprocess.run(prepare, check=True)
    model = tiny_saying("```python\ndef one(): return 1\n```", 5.5)
    files = ["data.train_files=mbpp/train.parquet", "data.val_files=mbpp/test.parquet"]
    steps = trained(pool, folder, "code", *files, f"{A}.model.path={model}", f"{A}.rollout.n=8")
    assert (max(column(steps, "critic/score/max")), min(column(steps, "critic/score/min"))) == (1, 0)


def test_the_recipe_with_a_judge_trains_on_its_verdicts(pool, folder, monkeypatch):  # noqa: F811
    monkeypatch.chdir(folder)
    judge = tiny_saying("\nYES", 30)
    models = [f"{A}.model.path={tiny()}", f"reward.reward_model.model_path={judge}"]
    steps = trained(pool, folder, "judge", *models, "reward.judge.parameters.temperature=1")
    assert column(steps, "critic/score/max") == [1, 1]
