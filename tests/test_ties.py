"""A run says when its scores all tie."""

import re
from types import SimpleNamespace

import pytest

from support.runs import column, toy_settings, train
from verl_like.config import load_config
from verl_like.config.load import fields
from verl_like.results.ties import CAUSES, METRIC, Ties
from verl_like.rewards.outcome import Outcome


def samples(*groups):
    return [
        SimpleNamespace(
            group=number,
            prompt=SimpleNamespace(content=[{"role": "user", "content": "2+2?"}]),
            attempt=SimpleNamespace(solution_str=f"\x1b[31m{place}", ground_truth=4),
            completion=SimpleNamespace(finish_reason="stop"),
            outcome=Outcome(score),
        )
        for number, scores in enumerate(groups)
        for place, score in enumerate(scores)
    ]


def ties(estimator="grpo"):
    return Ties(load_config({"actor_rollout_ref.model.path": "m", "algorithm.adv_estimator": estimator}), 100)


def warned_steps(messages):
    return [int(step) for step in re.findall(r"Step (\d+): this run is not learning", messages.text)]


def test_the_share_counts_the_groups_that_have_two_scores():
    assert ties().metrics(samples([1, 1], [0, None, 0], [0, 1], [0, 0.5], [1, None])) == {METRIC: 0.5}
    assert ties().metrics(samples([1], [0])) == {}


def test_the_warning_comes_after_three_steps_in_a_row_and_then_rarely(messages):
    watcher = ties()
    for step in range(1, 40):
        watcher.watch(step, samples([0, 0], [0, 1] if step == 3 else [1, 1]))
    assert warned_steps(messages) == [6, 33]
    assert "    prompt | 2+2?\n  response | \\x1b[31m0\n     score | 0\n     truth | 4\n" in messages.messages[-1]


@pytest.mark.parametrize(
    ("estimator", "groups", "warns"),
    [
        ("gae", [[0, 0], [1, 1]], False),
        ("gae", [[0], [1]], False),
        ("gae", [[0], [0]], True),
        ("rloo", [[0, 0], [1, 1]], True),
    ],
)
def test_without_a_group_baseline_only_one_score_for_all_is_a_tie(messages, estimator, groups, warns):
    watcher = ties(estimator)
    for step in (1, 2, 3):
        watcher.watch(step, samples(*groups))
    assert bool(warned_steps(messages)) == warns


def test_the_causes_name_real_settings():
    named = set(re.findall(r"Set ([\w.]+)=", " ".join(CAUSES)))
    assert named == {"reward.score_prompt", "data.rendered_prompts"}
    assert named <= fields().keys()


def test_a_run_with_a_constant_reward_says_so(pool, tmp_path, messages):
    steps = train(pool(1), toy_settings(tmp_path, reward="def compute_score(solution_str): return 0.25"))
    assert column(steps, METRIC) == [1, 1]
    assert warned_steps(messages) == [2]
    assert "16 of 16 scored 0.250" in messages.text
    assert "were cut off at data.max_response_length=8" in messages.text
