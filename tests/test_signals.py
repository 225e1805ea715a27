"""What a tool or a reward starts can be stopped, although the process that runs it outlives a stop signal."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.children import STOPPED, stop_children
from support.workers import inside
from verl_like.config.reward import RewardConfig
from verl_like.rewards.pool import RewardPool
from verl_like.trainer.preemption import Preemption

STOPS_ITS_CHILDREN = """
import os, signal
from support.children import stop_children

os.kill(os.getpid(), signal.SIGTERM)
with open({report!r}, "w") as report:
    report.write(repr(stop_children()))

def compute_score(data_source, solution_str, ground_truth, extra_info):
    return 0
"""


@pytest.fixture
def blocked_signals():
    """As in the driver of a job, on a cluster that was started to outlive SIGTERM."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    yield
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


def test_a_rank_outlives_sigterm_and_the_children_of_its_threads_do_not(pool):
    def like_a_tool(rank):
        os.kill(os.getpid(), signal.SIGTERM)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(stop_children).result()

    assert inside(pool(1), like_a_tool) == [STOPPED]


def test_a_reward_outlives_sigterm_and_its_children_do_not(tmp_path, blocked_signals):
    report = tmp_path / "report.txt"
    reward = tmp_path / "reward.py"
    reward.write_text(STOPS_ITS_CHILDREN.format(report=str(report)))
    config = RewardConfig.model_validate({"custom_reward_function": {"path": str(reward)}, "num_workers": 1})
    with closing(RewardPool(config)):
        assert report.read_text() == repr(STOPPED)


def test_a_driver_that_inherits_a_blocked_sigterm_still_hears_it(blocked_signals):
    with Preemption(60) as preemption, preemption.deferred():
        signal.raise_signal(signal.SIGTERM)
        heard = preemption.requested
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # or a failure would end pytest later
    assert heard
