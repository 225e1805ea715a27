"""Reward functions in their processes, and what becomes of failures."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from support.rewards import outcomes_of, scored
from support.runs import write_rows
from verl_like.config.load import load_part
from verl_like.errors import Abandoned, InputError, RunError
from verl_like.rewards.outcome import Attempt
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.scorers import gsm8k


@pytest.fixture
def scorer(tmp_path):
    """`scorer(code, settings)(truths)` gives the outcomes of responses with those ground truths."""
    with contextlib.ExitStack() as stack:

        def make(code, environment=None, **settings):
            (tmp_path / "reward.py").write_text(code)
            given = {
                "reward": {"num_workers": 2} | settings,
                "custom_reward_function.path": str(tmp_path / "reward.py"),
            }
            pool = stack.enter_context(contextlib.closing(RewardPool(load_part(given).reward, environment)))

            def score(truths):
                attempts = [Attempt(f"row {i + 1}", "toy", "text", truth, {}) for i, truth in enumerate(truths)]
                return outcomes_of(pool, attempts)

            return score

        yield make


def scores(outcomes):
    return [outcome.score for outcome in outcomes]


def test_a_spinning_scorer_is_killed_and_replaced_and_queueing_does_not_count(scorer):
    code = """
import os, time
def compute_score(ground_truth):
    while ground_truth == 0: pass
    time.sleep(0.3)
    return {'score': ground_truth, 'pid': os.getpid()}
"""
    score, pids = scorer(code, timeout=1), set()
    for _ in range(3):
        outcomes = score(range(8))
        assert scores(outcomes) == [None, *range(1, 8)]
        assert outcomes[0].failure == "timeout"
        pids |= {outcome.extras["pid"] for outcome in outcomes[1:]}
    assert len(pids) > 2 >= sum(map(psutil.pid_exists, pids))


def test_a_scorer_may_use_alarm_signals_and_declared_variables(scorer):
    code = """
import os, signal
def compute_score():
    signal.signal(signal.SIGALRM, print)
    signal.alarm(50)
    return int(os.environ['BONUS'])
"""
    assert scores(scorer(code, {"BONUS": "1"})([0, 0])) == [1, 1]


def test_a_scorer_that_raises_stops_the_run_with_its_traceback_and_row(scorer):
    with pytest.raises(RunError, match=r'(?s)failed on row 2.*reward.py", line 1.*ZeroDivisionError.*reward.on_error'):
        scorer("def compute_score(ground_truth): return 1 / ground_truth")([1, 0])


@pytest.mark.parametrize("bad", ["None", "float('nan')", "{'acc': 1}", "'1'", "__import__('os')._exit(3)"])
def test_each_policy_for_a_missing_score(scorer, bad):
    code, key = f"def compute_score(ground_truth): return {bad} if ground_truth is None else ground_truth", "on_invalid"
    key = "on_error" if "exit" in bad else key
    with pytest.raises(RunError, match=f"(?s)row 2.*{key}"):
        scorer(code)([1, None, 0, 1])
    assert scores(scorer(code, **{key: "skip"})([1, None, 0, 1])) == [1, None, 0, 1]
    assert scores(scorer(code, **{key: "zero"})([1, None, 0, 1])) == [1, 0, 0, 1]


def test_a_batch_scorer_gets_lists_and_a_wrong_count_always_stops(scorer):
    code = "def compute_score(ground_truths, solution_strs): return ground_truths + [0] * (len(solution_strs) == 4)"
    score = scorer(code, reward_manager={"name": "batch"}, on_error="zero", on_invalid="zero")
    assert scores(score([3, 1, 2])) == [3, 1, 2]
    with pytest.raises(RunError, match="5 scores for 4 responses"):
        score([1] * 4)


@pytest.mark.parametrize("argument", ["solution_strs", "completions=None"])
def test_a_function_of_the_whole_step_has_a_time_limit_of_its_own(scorer, argument):
    code = f"import time\ndef compute_score({argument}):\n    time.sleep(0.5)\n    return [1, 2]"
    assert scores(scorer(code, timeout=0.1)([0, 0])) == [1, 2]
    late = scorer(code, batch_timeout=0.1)([0, 0])
    assert [outcome.detail for outcome in late] == ["it took longer than reward.batch_timeout=0.1 s"] * 2


def test_coroutines_run_side_by_side_and_time_out_alone(scorer):
    code = """
import asyncio
running = 0
async def compute_score(ground_truth, bonus):
    global running
    running += 1
    await asyncio.sleep(ground_truth)
    most, running = running, running - 1
    return {"score": bonus, "running": most}
"""
    outcomes = scorer(code, timeout=1, num_workers=1, custom_reward_function={"reward_kwargs": {"bonus": 2}})(
        [0.2] * 9 + [60]
    )
    assert scores(outcomes) == [2] * 9 + [None]
    assert max(outcome.extras.get("running", 0) for outcome in outcomes) > 5


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def compute_scor(): pass", "does not define compute_score. It has compute_scor"),
        ("\nimport no_such_module", "line 2 cannot be loaded: ModuleNotFoundError"),
        ("def compute_score(:", "SyntaxError"),
        ("def compute_score(response): pass", "missing a required argument: 'response'"),
    ],
)
def test_a_reward_file_that_cannot_work_is_refused_at_once(scorer, code, message):
    with pytest.raises(InputError, match=message):
        scorer(code)


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        ("#### 5\n#### 1,234", "1234", 1),
        ("#### -3" + " and so on" * 60, -3, 1),
        ("#### 18", "9 * 2 = 18\n#### 18", 1),
        ("#### 18.0", "18", 0),
        ("The answer is 18", "18", 0),
    ],
)
def test_gsm8k(response, truth, score):
    assert gsm8k.compute_score(response, truth) == score


def test_a_dump_is_scored_again_in_one_process_where_a_breakpoint_works(tmp_path):
    code = """
import sys
def compute_score(solution_str):
    assert not {'ray', 'torch'} & set(sys.modules)
    breakpoint()
    return len(solution_str)
"""
    (tmp_path / "reward.py").write_text(code)
    rows = [{"output": "abc", "gts": 0, "score": 3}, {"output": "abcd", "gts": 0, "score": 1}]
    write_rows(tmp_path / "1.jsonl", rows)
    command = [sys.executable, "-m", "trainer.rescore", "1.jsonl", "custom_reward_function.path=reward.py"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONBREAKPOINT"}
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, input="p solution_str\nc\nc\n", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "(Pdb) 'abc'" in done.stdout
    assert "line 2: was 1, is 4.0\n2 responses, 1 changed, 0 failed; mean score 3.5" in done.stdout


def test_a_failure_during_a_preemption_drops_the_step_and_does_not_end_the_run(tmp_path):
    def asked_to_stop():
        raise Abandoned

    (tmp_path / "reward.py").write_text("def compute_score(solution_str): raise OSError('its child was terminated')")
    settings = {"custom_reward_function.path": str(tmp_path / "reward.py"), "on_error": "stop", "num_workers": 1}
    config = load_part({"reward": settings})
    with contextlib.closing(RewardPool(config.reward)) as rewards, pytest.raises(Abandoned):
        scored(config, rewards, [Attempt("row 1", "toy", "text", None, {})], check_stop=asked_to_stop)
