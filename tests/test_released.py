"""What was written for the first release, or by it, keeps working. See `released/make_run.py`."""

import hashlib
import json
import runpy
import tarfile
from functools import partial
from pathlib import Path

import pytest

from support.runs import column, read_rows, toy_settings, train, write_rows
from verl_like.commands import model_merger
from verl_like.errors import InputError
from verl_like.models.plain import plain_model

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def released_settings(tmp_path, monkeypatch):
    """Unpacks the release's run into the current folder, to which its paths are relative."""
    with tarfile.open(RELEASED / "run.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("settings.json").read_text())


def test_the_releases_example_runs_unchanged(pool, tmp_path):
    source = (RELEASED / "best_of_n.py").read_bytes()
    name_in_git = hashlib.sha1(b"blob %d\0%b" % (len(source), source)).hexdigest()
    assert name_in_git == "a13cc80d2735cb6981be876a50462d766118759d"
    example = runpy.run_path(str(RELEASED / "best_of_n.py"))
    changes = {
        "A.actor": {"use_kl_loss": True, "optim.lr": 0.01},
        "trainer": {"total_training_steps": 4, "save_freq": 4, "test_freq": 4},
    }
    job = partial(example["PpoJob"], trainer_class=example["BestOfN"])
    steps = train(pool(1), toy_settings(tmp_path, changes) | example["SETTINGS"], job=job)
    scores = column(steps, "critic/score/mean")
    assert scores[-1] > scores[0]
    assert all(step["best/score/mean"] > step["critic/score/mean"] for step in steps.values())
    assert "val-core/toy/acc/mean@1" in steps[4]
    assert (tmp_path / "run/global_step_4/state.json").exists()


def test_the_releases_checkpoint_resumes_as_the_release_went_on(pool, released_settings, messages):
    expected = json.loads(Path("metrics.json").read_text())
    steps = train(pool(1), released_settings)
    assert list(steps) == [3, 4]
    for step, metrics in steps.items():
        for name in ("critic/score/mean", "actor/grad_norm", "critic/grad_norm", "actor/reward_kl_penalty_coeff"):
            assert metrics[name] == pytest.approx(expected[str(step)][name], rel=1e-3)
    assert "hanged since the checkpoint" not in messages.text


def test_the_releases_checkpoint_exports(released_settings):
    model_merger.main(["merge", "--local_dir=run/global_step_2/actor", "--target_dir=exported"])
    base, exported = (plain_model(Path(name).resolve()).lm_head.weight for name in ("model", "exported"))
    assert 0 < (exported - base).abs().max() < 0.01


def test_without_checksums_a_file_that_was_cut_short_is_still_found(released_settings):
    file = Path("run/global_step_2/critic/state/__1_0.distcp")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"__1_0.distcp is damaged: it has \d+ of its"):
        train(None, released_settings)


@pytest.mark.parametrize("order", [1, -1], ids=["a copy", "other rows"])
def test_without_a_fingerprint_the_training_files_are_compared(released_settings, messages, order):
    write_rows(Path("other.jsonl"), read_rows("train.jsonl")[::order])
    train(None, released_settings | {"data.train_files": "other.jsonl", "trainer.dry_run": True})
    assert ("The training data has changed" in messages.text) == (order == -1)
