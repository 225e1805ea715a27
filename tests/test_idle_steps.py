"""A run that has nothing to train on, step after step, stops and says why."""

from dataclasses import replace
from functools import partial

import pytest

from support.runs import column, toy_settings, train
from verl_like.errors import InputError, RunError
from verl_like.trainer.ppo import PpoTrainer
from verl_like.trainer.ppo_job import PpoJob

LIMIT = {"trainer.max_skipped_updates": 2, "trainer.total_training_steps": 4}
STOPPED = r"Step 2: there was nothing to train on 2 time\(s\) in a row \(trainer.max_skipped_updates\)\. "
NO_SCORE = "def compute_score(): return None"
CORRECTION = "algorithm.rollout_correction"
# Top-k makes the engine's probabilities many times the trainer's.
REJECTING = {"A.rollout.top_k": 2, f"{CORRECTION}.rollout_rs": "token_k1", f"{CORRECTION}.rollout_rs_threshold": 1.1}
SILENT_LOOP = """
from verl.experimental.agent_loop import AgentLoopBase, AgentLoopOutput

class Silent(AgentLoopBase):
    async def run(self, sampling_params, **row):
        return AgentLoopOutput(prompt_ids=[9], response_ids=[9], response_mask=[0], reward_score=1)
"""
CAUSES = {
    "a slow batch function": (
        {"reward.batch_timeout": 0.2},
        "import time\ndef compute_score(solution_strs): time.sleep(60)",
        r"16 timed out.*reward.batch_timeout=0.2 s",
    ),
    "errors that are scored 0": (
        {"reward.on_error": "zero"},
        "def compute_score(): return 1 / 0",
        r"(?s:16 failed.*ZeroDivisionError)",
    ),
    "rejection": (REJECTING, "def compute_score(): return 1", "Rollout correction left no token"),
    "rejection in bypass mode": (
        REJECTING | {f"{CORRECTION}.bypass_mode": True},
        "def compute_score(): return 1",
        "Rollout correction left no token",
    ),
    "weights of 0": (
        {"A.rollout.top_k": 2, CORRECTION: {"rollout_is": "token", "rollout_is_threshold": "0.9_1.1"}},
        "def compute_score(): return 1",
        "Rollout correction left no token",
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause_stops_the_run_and_is_named(pool, tmp_path, cause):
    changes, reward, reason = CAUSES[cause]
    with pytest.raises(RunError, match=f"{STOPPED}.*{reason}") as stopped:
        train(pool(1), toy_settings(tmp_path, LIMIT | changes, reward))
    assert not isinstance(stopped.value, InputError)  # so the exit status is 1


def test_episodes_without_a_sampled_token_stop_the_run(pool, tmp_path):
    (tmp_path / "loop.py").write_text(SILENT_LOOP)
    (tmp_path / "loops.yaml").write_text(f"- name: silent\n  _target_: {tmp_path}/loop.py:Silent\n")
    agent = {"agent_loop_config_path": str(tmp_path / "loops.yaml"), "default_agent_loop": "silent"}
    with pytest.raises(RunError, match=f"{STOPPED}.*16 had no sampled token"):
        train(pool(1), toy_settings(tmp_path, LIMIT | {"A.rollout.agent": agent}))


def test_a_users_own_step_is_stopped_too(pool, tmp_path):
    class Skipping(PpoTrainer):
        def step(self, progress, timed):
            _, progress, metrics = self.sample(progress, timed)
            return replace(progress, step=progress.step + 1), metrics

    settings = toy_settings(tmp_path, LIMIT | {"reward.on_invalid": "skip"}, NO_SCORE)
    with pytest.raises(RunError, match=f"{STOPPED}.*16 got no finite score"):
        train(pool(1), settings, job=partial(PpoJob, trainer_class=Skipping))


@pytest.mark.parametrize(
    "changes",
    [LIMIT | {"algorithm.filter_groups.enable": True}, {"trainer.total_training_steps": 2}],
    ids=["rounds of group filtering", "a run shorter than the limit"],
)
def test_what_would_never_reach_the_limit_is_stopped_too(pool, tmp_path, changes):
    with pytest.raises(RunError, match=r"nothing to train on 2 time.*got no finite score"):
        train(pool(1), toy_settings(tmp_path, changes | {"reward.on_invalid": "skip"}, NO_SCORE))


def test_ties_warm_up_and_single_failures_do_not_stop_a_run(pool, tmp_path):
    every_other_step = """
calls = 0
def compute_score(solution_strs):
    global calls
    calls += 1
    return [None if calls in (3, 5) else 1] * len(solution_strs)
"""
    changes = {
        "reward.on_invalid": "skip",
        "trainer": {"max_skipped_updates": 2, "total_training_steps": 7, "critic_warmup": 3},
        f"{CORRECTION}.rollout_is": "token",
    }
    steps = train(pool(1), toy_settings(tmp_path, changes, every_other_step))
    assert column(steps, "reward/invalid_count") == [0, 0, 16, 0, 16, 0, 0]
    assert column(steps, "actor/grad_norm") == [0, 0, 0]
