"""What a reward function can ask for, and how a dry run finds out what it lacks."""

import contextlib
import importlib
import sys

import numpy as np
import pytest

from support.episodes import TOKENIZER, encoded
from support.models import EOS
from support.runs import toy_rows, toy_settings, train, write_rows
from verl_like import compat
from verl_like.config.load import load_part
from verl_like.data.prompts import Prompts
from verl_like.errors import InputError
from verl_like.rewards.function import RewardFunction
from verl_like.rewards.pool import RewardPool
from verl_like.rollout.engine import Completion
from verl_like.sampling.attempts import Attempts
from verl_like.sampling.reward_check import check_reward

CHAT = [{"role": "user", "content": "Q"}]
RENDERED = "<s><|user|>Q</s>\n<|assistant|>"
ROW = {"prompt": CHAT, "answer": "7", "level": 3, "method": "a column", "extra_info": {"tags": {"a": 1}}}


def prepared(folder, code, rows=(ROW,), **settings):
    (folder / "reward.py").write_text(code)
    given = {"custom_reward_function.path": str(folder / "reward.py"), "reward.num_workers": 1}
    config = load_part(given | {"data.train_files": write_rows(folder / "rows.jsonl", rows)} | settings)
    return config, Prompts(config.data, TOKENIZER, "train")


def scored(folder, code, **settings):
    """The outcome of the response `A`, and its attempt."""
    config, prompts = prepared(folder, code, **settings)
    function = RewardFunction(config.reward)
    completion = Completion(0, np.array([*encoded("A"), EOS]), None, "stop")
    attempt = Attempts(config, TOKENIZER, function).of(prompts[0], completion)
    return function([attempt])[0], attempt


def check(folder, code, dry_run=True, **settings):
    config, prompts = prepared(folder, code, **{"trainer.dry_run": dry_run} | settings)
    with contextlib.closing(RewardPool(config.reward)) as rewards:
        check_reward(config, TOKENIZER, rewards, [prompts])


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_function_of_one_response_can_ask_for_the_prompt_and_the_columns(tmp_path, keyword):
    code = f"""
{keyword} compute_score(solution_str, prompt, prompt_str, row, level, hint=None, method="own", **rest):
    return {{"score": level, "seen": [prompt, prompt_str, row["answer"], hint, method, sorted(rest)]}}
"""
    outcome, _ = scored(tmp_path, code)
    assert outcome.score == 3
    assert outcome.extras["seen"] == [CHAT, RENDERED, "7", None, "own", ["data_source", "extra_info", "ground_truth"]]


def test_a_batch_function_can_ask_for_them_as_lists(tmp_path):
    code = "def compute_score(solution_strs, prompts, rows, level): return [{'score': 0, 'seen': [prompts, level]}]"
    assert scored(tmp_path, code)[0].extras["seen"] == [[CHAT], [3]]


def test_a_function_that_does_not_ask_is_sent_nothing_more(tmp_path):
    assert scored(tmp_path, "def compute_score(**everything): return 0")[1].row == {}


def test_a_column_never_stands_in_for_the_response(tmp_path):
    with pytest.raises(InputError, match="missing a required argument: 'method'"):
        scored(tmp_path, "def compute_score(method, answer): return method == answer")


@pytest.mark.parametrize(
    ("code", "manager"),
    [
        ("def compute_score(solution_str): return {'score': 0, 'seen': solution_str}", "naive"),
        ("def compute_score(source, text, truth): return {'score': 0, 'seen': text}", "prime"),
        ("def compute_score(solution_strs): return [{'score': 0, 'seen': solution_strs[0]}]", "batch"),
    ],
)
def test_score_prompt_puts_the_prompt_with_its_special_tokens_before_the_response(tmp_path, code, manager):
    settings = {"reward.reward_manager.name": manager}
    assert scored(tmp_path, code, **settings)[0].extras["seen"] == "A"
    outcome, attempt = scored(tmp_path, code, **settings | {"reward.score_prompt": True})
    assert outcome.extras["seen"] == RENDERED + "A"
    assert attempt.solution_str == "A"  # for dumps and the reward model


@pytest.mark.parametrize(
    ("code", "lookup"),
    [
        ("def compute_score(extra_info): return extra_info['level']", "extra_info['level']"),
        ("async def compute_score(extra_info): return 'é' and extra_info['tags']['b']", "extra_info['tags']['b']"),
        ("def compute_score(completions, **kw): return [x for x in kw['solution']]", "kw['solution']"),
        ("def compute_score(solution_strs, extra_infos): return [info['x'] for info in extra_infos]", "info['x']"),
        ("def read(info): return info['x']\ndef compute_score(extra_info): return read(extra_info)", "info['x']"),
        ("def compute_score(solution_str): return {}['answer']", None),
        ("def compute_score(solution_str):\n    parsed = {}\n    return parsed['answer']", None),
        ("def compute_score(solution_str, extra_info): return extra_info['tags'][solution_str]", None),
        ("def compute_score(solution_str): return int(solution_str)", None),
    ],
)
def test_a_missing_key_of_the_row_is_told_from_a_fault_of_the_response(tmp_path, code, lookup):
    outcome, _ = scored(tmp_path, code)
    assert (outcome.failure, outcome.failed_lookup) == ("error", lookup)


def test_every_run_refuses_an_argument_that_is_no_column_and_only_a_dry_run_calls_the_function(tmp_path):
    with pytest.raises(InputError, match=r"argument 'levl', which is no column of data\.train_files.*mean 'level'"):
        check(tmp_path, "def compute_score(completions, levl, **rest): pass", dry_run=False)
    code = f"def compute_score(solution_str, level): open({str(tmp_path / 'called')!r}, 'w')"
    check(tmp_path, code, dry_run=False, rows=[*toy_rows(3), ROW])
    assert not (tmp_path / "called").exists()


def test_a_dry_run_refuses_a_missing_key_and_warns_of_what_the_response_may_have_caused(tmp_path, messages):
    changes = {"trainer.dry_run": True, "reward.on_error": "zero"}
    with pytest.raises(InputError, match=r"reads extra_info\['level'\], which it does not get for .*jsonl, line 1"):
        train(None, toy_settings(tmp_path, changes, "def compute_score(extra_info): return extra_info['level']"))
    check(tmp_path, "def compute_score(solution_str): return float(solution_str)")
    assert messages.records[-1].levelname == "WARNING"
    assert "ValueError: could not convert" in messages.messages[-1]


def test_a_dry_run_gives_a_batch_function_a_whole_group_and_an_episodes_fields(tmp_path, messages):
    code = """
def compute_score(solution_strs, extra_infos):
    return [len(info["turn_scores"]) + 2 for info in extra_infos[:4]]
"""
    settings = {"actor_rollout_ref.rollout.multi_turn.enable": True, "actor_rollout_ref.rollout.n": 4}
    check(tmp_path, code, **settings)
    assert messages.messages[-1].endswith("line 1 scores 2.")
    with pytest.raises(InputError, match="it returned 4 scores for 5 responses"):
        check(tmp_path, code, **settings | {"actor_rollout_ref.rollout.n": 5})


def test_a_users_test_can_import_verls_names_and_an_installed_verl_is_hidden_only_then(tmp_path, monkeypatch):
    (tmp_path / "verl").mkdir()
    (tmp_path / "verl/__init__.py").write_text("REAL = True")
    (tmp_path / "my_reward.py").write_text("from verl.utils.reward_score.gsm8k import compute_score")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        compat.uninstall()
        real = importlib.import_module("verl")
        assert real.REAL
        compat.install()
        assert importlib.import_module("my_reward").compute_score("#### 3", "3") == 1
        assert not hasattr(importlib.import_module("verl"), "REAL")
        compat.uninstall()
        assert importlib.import_module("verl") is real
    finally:
        sys.modules.pop("verl", None)
        sys.modules.pop("my_reward", None)
        compat.install()
