"""Validation metrics and the console's lines."""

from types import SimpleNamespace

import pytest

from support.runs import parse_steps
from verl_like.results.validation import summarise
from verl_like.rewards.outcome import Outcome
from verl_like.tracking.console import Console


def samples(returned, n=1):
    prompt = SimpleNamespace(data_source="toy")
    return [SimpleNamespace(group=i // n, prompt=prompt, outcome=Outcome.of(value)) for i, value in enumerate(returned)]


def test_each_extra_is_averaged_over_the_rows_that_have_it():
    returned = [
        1.0,
        {"score": 0, "acc": 0},
        {"score": 1, "fmt": 1, "pred": "x", "note": "y"},
        {"score": 0, "acc": None},
    ]
    assert summarise(samples(returned), 1) == {
        "val-aux/toy/reward/mean@1": 0.5,
        "val-core/toy/acc/mean@1": 0.5,  # the bare 1.0 counts as an accuracy
        "val-aux/toy/score/mean@1": pytest.approx(1 / 3),
        "val-aux/toy/fmt/mean@1": 1,
    }


def test_best_worst_and_majority_at_n():
    returned = [{"score": right, "pred": "AB"[right]} for right in (1, 0, 0, 0)]
    found = summarise(samples(returned * 2, 4), 4)
    assert found["val-core/toy/reward/mean@4"] == 0.25
    assert found["val-aux/toy/reward/best@2/mean"] == pytest.approx(1 - 0.75**2, abs=0.04)
    assert found["val-core/toy/reward/best@4/mean"] == pytest.approx(1 - 0.75**4, abs=0.04)
    assert found["val-aux/toy/reward/worst@2/mean"] == pytest.approx(0.25**2, abs=0.03)
    assert found["val-core/toy/reward/maj@4/mean"] == pytest.approx(0.156, abs=0.04)  # half of the ties are won


def test_a_users_text_cannot_break_a_console_line(capsys):
    Console(0, 1).log(1, {"val-core/a\nstep:9 - b\x1b[2J/acc": 0.5})
    assert parse_steps(capsys.readouterr().out) == {1: {"val-core/a_step_9_b_[2J/acc": 0.5}}
