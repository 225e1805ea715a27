"""Each response is scored by itself: no call waits for another, or fails because of it."""

import contextlib
from concurrent.futures import wait

import pytest

from support.rewards import outcomes_of, scored
from verl_like.config.load import load_part
from verl_like.errors import RunError
from verl_like.rewards.dispatcher import ASYNC_CALLS_PER_PROCESS
from verl_like.rewards.outcome import Attempt, TrainerState
from verl_like.rewards.pool import RewardPool

PATIENCE = 60
WAITS_FOR_A_FILE = """
import asyncio, os

async def compute_score(ground_truth):
    while ground_truth and not os.path.exists(ground_truth):
        await asyncio.sleep(0.01)
    return 1

def style(solution_str):
    return asyncio.run(compute_score(None))
"""
RUNS_ITS_ROW = """
import asyncio, ctypes, os, sys, time

async def leave():
    sys.exit(2)

async def stubborn():
    while True:
        try:
            await asyncio.sleep(60)
        except BaseException:
            pass

async def compute_score(ground_truth):
    await asyncio.sleep(0.1)
    if ground_truth:
        await eval(ground_truth)
    await asyncio.sleep(0.2)
    return {"score": 1, "pid": os.getpid()}

def throw(error):
    raise error
"""


@pytest.fixture
def rewards(tmp_path):
    with contextlib.ExitStack() as stack:

        def make(code, names="compute_score", **settings):
            (tmp_path / "reward.py").write_text(code)
            function = {"path": str(tmp_path / "reward.py"), "name": names}
            config = load_part({"reward": {"num_workers": 1, "custom_reward_function": function} | settings}).reward
            return stack.enter_context(contextlib.closing(RewardPool(config)))

        yield make


def attempt(truth=None, **row):
    return Attempt("row 1", "toy", "text", truth, {}, row)


def results(futures):
    return [future.result(PATIENCE) for future in futures]


@pytest.mark.parametrize("names", [["compute_score"], ["style", "compute_score"]])
def test_a_slow_async_call_holds_up_no_later_one(rewards, tmp_path, names):
    pool = rewards(WAITS_FOR_A_FILE, names)
    slow = pool.submit(attempt(str(tmp_path / "go")))
    later = [pool.submit(attempt()) for _ in range(3 * ASYNC_CALLS_PER_PROCESS)]
    assert {outcome.score for outcome in results(later)} == {len(names)}
    assert not slow.done()
    (tmp_path / "go").touch()
    assert slow.result(PATIENCE).score == len(names)


def test_a_waiting_response_can_be_cancelled_and_closing_ends_the_others(rewards, tmp_path):
    pool = rewards(WAITS_FOR_A_FILE)
    running = [pool.submit(attempt(str(tmp_path / "go"))) for _ in range(ASYNC_CALLS_PER_PROCESS)]
    cancelled, last, endless = (pool.submit(attempt(truth)) for truth in (None, None, str(tmp_path / "never")))
    assert cancelled.cancel()
    (tmp_path / "go").touch()
    assert not wait([*running, cancelled, last], PATIENCE).not_done
    pool.close()
    assert [outcome.failure for outcome in results([last, endless, pool.submit(attempt())])] == [None, "fatal", "fatal"]


def test_a_flush_is_one_batch_in_the_given_order_without_what_was_cancelled(rewards):
    pool = rewards("def compute_score(ground_truths, solution_strs): return [{'score': 0, 'batch': ground_truths}] * 3")
    futures = {number: pool.submit(attempt(number)) for number in (5, 2, 7, 0, 3, 6, 1)}
    futures[2].cancel()
    pool.flush([futures[7], futures[5], futures[6]])
    assert futures[5].result(PATIENCE).extras["batch"] == [7, 5, 6]
    assert not futures[0].done()
    pool.flush([futures[0], futures[1], futures[2], futures[3]])
    assert futures[3].result(PATIENCE).extras["batch"] == [0, 1, 3]


def test_an_exit_in_an_async_call_fails_only_that_call_and_keeps_the_process(rewards):
    faults = [
        "sys.exit(1)",
        "asyncio.create_task(leave())",
        "asyncio.gather(leave(), asyncio.sleep(0))",
        "asyncio.wait_for(leave(), 9)",
        "asyncio.to_thread(sys.exit)",
        "throw(asyncio.CancelledError())",
        "throw(BaseException())",
    ]
    pool = rewards(RUNS_ITS_ROW, timeout=1)
    first = pool.submit(attempt()).result(PATIENCE)
    outcomes = results([pool.submit(attempt(truth)) for truth in [*faults, "stubborn()", *[None] * 20]])
    assert [outcome.failure for outcome in outcomes] == ["error"] * len(faults) + ["timeout"] + [None] * 20
    assert "SystemExit: 1" in outcomes[0].detail
    assert {outcome.extras["pid"] for outcome in outcomes[-20:]} == {first.extras["pid"]}


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        ("os._exit(3)", "error"),
        ("time.sleep(60)", "timeout"),
        pytest.param("throw(KeyboardInterrupt())", "error", marks=pytest.mark.slow),
        pytest.param("asyncio.to_thread(os._exit, 3)", "error", marks=pytest.mark.slow),
        pytest.param("asyncio.to_thread(pow, 9, 9**12)", "timeout", marks=pytest.mark.slow),
    ],
)
def test_an_async_call_that_takes_its_process_down_costs_its_neighbours_nothing(rewards, fault, failure):
    pool = rewards(RUNS_ITS_ROW, timeout=1)
    outcomes = results([pool.submit(attempt(truth)) for truth in [None] * 5 + [fault] + [None] * 5])
    assert [outcome.failure for outcome in outcomes] == [None] * 5 + [failure] + [None] * 5


def test_the_time_for_which_neighbours_block_the_loop_is_no_timeout(rewards):
    pool = rewards(RUNS_ITS_ROW, timeout=1)
    outcomes = results([pool.submit(attempt("asyncio.sleep(0, time.sleep(0.15))")) for _ in range(10)])
    assert [outcome.score for outcome in outcomes] == [1] * 10


def test_what_a_reward_raises_or_returns_reaches_the_console_short_and_harmless(rewards, messages):
    code = """
class Loud:
    def __repr__(self): return "\\x1b[2J" * 9999
    __str__ = __repr__
def deep(): return deeper()
def deeper(): return deep()
def compute_score(ground_truth):
    if ground_truth == "returns": return Loud()
    if ground_truth == "deep": deep()
    try:
        raise OSError("the cause")
    except OSError as error:
        raise ValueError("\\x1b]0;title\\x07\\r\\u202e" + ground_truth * 500_000 + "end") from error
"""
    pool = rewards(code, on_invalid="skip")
    for truth, expected in [
        ("ab", "the cause"),
        ("a\n", r"ValueError: \x1b]0;title\x07\r\u202e"),
        ("deep", "Recursion"),
    ]:
        with pytest.raises(RunError) as raised:
            outcomes_of(pool, [attempt(truth)])
        assert expected in str(raised.value)
        assert str(raised.value).replace("\n", "").isprintable()
        assert len(str(raised.value)) < 5000
    scored(load_part({}), pool, [attempt("returns")])
    assert r"it returned \x1b[2J" in messages.messages[-1]
    assert len(messages.messages[-1]) < 500


def test_a_trl_function_gets_the_trainers_state_and_can_log(rewards):
    code = """
def by_name(completion_ids, trainer_state, log_extra):
    log_extra("tokens", [len(ids) for ids in completion_ids])
    return [trainer_state.global_step / trainer_state.max_steps, None]

class Judge:
    async def __call__(self, completions, **kwargs):
        kwargs["log_metric"]("step", kwargs["trainer_state"].global_step)
        return kwargs["level"]

judge = Judge()
"""
    pool = rewards(code, ["by_name", "judge"])
    pool.trainer_state = TrainerState(global_step=3, max_steps=4)
    attempts = [attempt(completions="a", completion_ids=[7] * level, level=level) for level in (1, 2)]
    first, second = outcomes_of(pool, attempts)
    assert (first.score, first.extras) == (1.75, {"tokens": 1, "by_name": 0.75, "step": 3, "judge": 1})
    assert (second.score, second.extras) == (2, {"tokens": 2, "step": 3, "judge": 2})
