"""Resuming after divergence, after damage, on other data, and in a folder that other runs have used."""

import json
import os
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from support.models import tiny
from support.runs import read_rows, resumed_from, saved_tensors, toy_rows, toy_settings, train, write_rows
from verl_like.checkpoints import health
from verl_like.checkpoints.progress import Progress
from verl_like.checkpoints.saving import Checkpoints
from verl_like.checkpoints.state import QUEUE_FILE, State
from verl_like.commands import model_merger
from verl_like.config import load_config
from verl_like.data.order import Position
from verl_like.errors import InputError, RunError

SAVING = {
    "data": {"train_batch_size": 2, "shuffle": False},
    "A.actor.checkpoint.save_contents": ["model", "optimizer", "hf_model"],
    "trainer.save_freq": 1,
    "trainer.total_training_steps": 3,
}
LONGER = SAVING | {"trainer.total_training_steps": 4}
DRY = LONGER | {"trainer.dry_run": True}


def steps_in(folder):
    return sorted(int(path.name.removeprefix("global_step_")) for path in folder.glob("global_step_*"))


@pytest.fixture(scope="module")
def three_steps(shared_pools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    with shared_pools(2).borrowed() as ranks:
        train(ranks, toy_settings(folder, SAVING))
    return folder / "run"


@pytest.fixture
def run_folder(three_steps, tmp_path):
    return shutil.copytree(three_steps, tmp_path / "run")


def checkpoints_of(settings, run_folder, data_digest=None):
    """What a run with these settings finds, without its model or data."""
    roles = State.read(run_folder / "global_step_1").roles
    return Checkpoints(load_config(settings), {role: saved.parameters for role, saved in roles.items()}, data_digest)


def test_a_run_that_diverges_keeps_its_last_healthy_checkpoint(pool, tmp_path, messages):
    changes = SAVING | {"A.actor.optim.lr": 1e30, "trainer": {"total_training_steps": 20, "max_actor_ckpt_to_keep": 1}}
    changes |= {"A.actor.optim.lr_warmup_steps": 2, "A.actor.entropy_coeff": 0.01, "trainer.max_skipped_updates": 3}
    with pytest.raises(RunError, match="not finite"):
        train(pool(1), toy_settings(tmp_path, changes))
    assert steps_in(tmp_path / "run") == [1, 2, 4]
    healthy = Path(re.search(r"The last healthy checkpoint is (\S+)\. To go on", messages.text)[1])
    assert healthy == tmp_path / "run/global_step_1"  # the warm-up's first step has a rate of 0
    assert max(tensor.abs().max() for tensor in saved_tensors(healthy / "actor").values()) < 10


def test_when_the_first_update_ruins_the_model_no_checkpoint_is_called_healthy(tmp_path, run_folder, messages):
    diverged = Progress("id", step=3, skipped_updates={"actor": 2}, last_healthy_step=1)
    checkpoints_of(toy_settings(tmp_path, LONGER), run_folder).advise_after_divergence(diverged)
    assert "step 3 was not finite. No checkpoint is known to be from before the damage." in messages.text


class NoWeights:
    def start_saving(self, folder, contents, background):
        folder.mkdir(parents=True)

    def finish_saving(self):
        return [None]


@pytest.mark.parametrize("seed", range(12))
def test_pruning_never_takes_the_last_checkpoint_that_a_healthy_gradient_followed(tmp_path, seed):
    draw = random.Random(seed)
    keep, every = draw.randint(1, 3), draw.randint(1, 3)
    changes = {"trainer.save_freq": every, "trainer.max_actor_ckpt_to_keep": keep}
    checkpoints = Checkpoints(load_config(toy_settings(tmp_path, changes)), {"actor": 1})
    checkpoints.open()
    progress, saved, proven = checkpoints.progress, [], []
    for step in range(1, 16):
        norm = draw.choice([1.0, 1.0, 0.0, float("nan"), float("inf")])
        progress = health.with_health_noted(replace(progress, step=step), {"actor/grad_norm": norm})
        if norm == 1:
            proven = saved[-1:]
        checkpoints.prune_spared(progress.last_healthy_step)
        if step % every == 0:
            checkpoints.save({"actor": NoWeights()}, progress, background=False)
            saved.append(step)
        checkpoints.wait()
        needed = {*saved[-keep:], *proven}
        assert needed <= set(steps_in(tmp_path / "run")) <= needed | {progress.last_healthy_step}
    checkpoints.close()


def zero_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


def flip_one_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def take_from_the_step_before(path):
    shutil.copyfile(str(path).replace("global_step_3", "global_step_2"), path)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("actor/state/__0_0.distcp", zero_the_middle),
        ("actor/state/__1_0.distcp", flip_one_bit),
        ("actor/state/__1_0.distcp", cut_short),
        ("actor/state/__1_0.distcp", take_from_the_step_before),
        ("actor/state/__1_0.distcp", os.remove),
        ("actor/state/.metadata", flip_one_bit),
        ("actor/state/.metadata", os.remove),
        ("actor/state/checksums.1.crc32", cut_short),
        ("actor", shutil.rmtree),
        ("state.json", cut_short),
    ],
)
def test_damage_is_refused_before_any_worker_starts_and_the_newest_whole_checkpoint_is_named(run_folder, file, damage):
    damage(run_folder / "global_step_3" / file)
    with pytest.raises(
        InputError, match=rf"(?s)global_step_3.*newest whole checkpoint is {run_folder}/global_step_2\."
    ):
        checkpoints_of(toy_settings(run_folder.parent, LONGER), run_folder)


def test_the_advice_passes_over_further_damage_and_works(pool, tmp_path, run_folder):
    zero_the_middle(run_folder / "global_step_3/actor/state/__0_0.distcp")
    (run_folder / "global_step_2/state.json").unlink()
    with pytest.raises(InputError, match="its checksum is") as refusal:
        train(None, toy_settings(tmp_path, LONGER))
    advice = dict(re.findall(r"(trainer\.\w+)=(\S+)", str(refusal.value)))
    assert list(train(pool(1), toy_settings(tmp_path, SAVING | advice))) == [2, 3]
    assert steps_in(next(run_folder.glob("superseded_*"))) == [2, 3]


@pytest.mark.parametrize(("stateless", "resumed"), [(2, 3), (3, 2)])
def test_a_folder_without_a_state_blocks_no_other(tmp_path, run_folder, stateless, resumed):
    (run_folder / f"global_step_{stateless}/state.json").unlink()
    assert checkpoints_of(toy_settings(tmp_path, LONGER), run_folder).progress.step == resumed
    with pytest.raises(InputError, match=rf"(?s)has no state.json.*newest whole checkpoint is \S+_{resumed}\."):
        checkpoints_of(toy_settings(tmp_path, resumed_from(run_folder / f"global_step_{stateless}")), run_folder)


def test_damaged_weights_are_neither_exported_nor_taken_as_a_model(tmp_path, run_folder):
    actor = run_folder / "global_step_3/actor"
    zero_the_middle(actor / "state/__1_0.distcp")
    with pytest.raises(InputError, match=r"is damaged.*newest whole checkpoint is \S+global_step_2\."):
        model_merger.main(["merge", f"--local_dir={actor}", f"--target_dir={tmp_path / 'exported'}"])
    zero_the_middle(actor / "huggingface/model.safetensors")
    with pytest.raises(InputError, match=r"model.safetensors is damaged"):
        train(None, toy_settings(tmp_path / "next", {"A.model.path": str(actor)}))


def test_a_queue_comes_back_with_its_data_and_is_checked(tmp_path, run_folder):
    checkpoint, settings = run_folder / "global_step_3", toy_settings(tmp_path, LONGER)
    state = State.read(checkpoint)
    replace(state, progress=replace(state.progress, queue=b"\x00rollouts"), data_digest="old").write(checkpoint)
    assert "queue" not in json.loads((checkpoint / "state.json").read_text())["progress"]
    same, other = (checkpoints_of(settings, run_folder, digest).progress for digest in ("old", "new"))
    assert (same.queue, same.position) == (b"\x00rollouts", Position(0, 6))
    assert (other.queue, other.position) == (None, Position(0, 0))
    assert "rollouts" not in repr(Progress("id", queue=b"rollouts"))
    flip_one_bit(checkpoint / QUEUE_FILE)
    with pytest.raises(InputError, match=f"{QUEUE_FILE} is damaged"):
        checkpoints_of(settings, run_folder)


def test_a_file_that_was_replaced_starts_at_its_beginning_once(pool, tmp_path, run_folder, messages):
    ranks = pool(1)
    for last_step, expected_rows in ((4, {1, 2}), (5, {3, 4})):
        changes = {"trainer.total_training_steps": last_step, "trainer.rollout_data_dir": str(tmp_path / "dumps")}
        settings = toy_settings(tmp_path, SAVING | changes)
        write_rows(tmp_path / "train.jsonl", toy_rows(8)[::-1])
        train(ranks, settings)
        assert {row["source_row"] for row in read_rows(tmp_path / f"dumps/{last_step}.jsonl")} == expected_rows
    assert messages.text.count("The training data has changed") == 1


@pytest.mark.parametrize("change", ["only the name and the format", "one answer", "one more row", "the subset"])
def test_data_is_other_data_when_its_rows_are(tmp_path, run_folder, messages, change):
    rows = toy_rows(9 if change == "one more row" else 8)
    if change == "one answer":
        rows[5]["reward_model"]["ground_truth"] = -1
    (tmp_path / "moved.json").write_text(json.dumps(rows, indent=2))
    changes = {"data.train_files": str(tmp_path / "moved.json")}
    if change == "the subset":
        changes["data.train_max_samples"] = 7
    train(None, toy_settings(tmp_path, DRY | changes))
    assert ("The training data has changed" in messages.text) == (change != "only the name and the format")


def test_a_finished_run_says_that_nothing_is_left(tmp_path, run_folder, messages):
    assert train(None, toy_settings(tmp_path, SAVING | {"trainer.val_before_train": True})) == {}
    assert re.search(r"Nothing is left to do.*global_step_3.*raise trainer.total_training_steps", messages.text)
    assert "Resuming" not in messages.text


def test_the_default_folder_blocks_no_other_model(pool, tmp_path, three_steps, monkeypatch, messages):
    monkeypatch.chdir(tmp_path)
    usual = shutil.copytree(three_steps, tmp_path / "checkpoints/verl_examples/gsm8k")
    default = SAVING | {"trainer.default_local_dir": None, "trainer.total_training_steps": 1}
    default["trainer.logger"] = ["console", "file"]
    other = toy_settings(tmp_path, default | {"A.model.path": str(tiny("llama"))})
    ranks = pool(1)
    assert list(train(ranks, other)) == [1]
    beside = usual.with_name(f"gsm8k@{tiny('llama').name}")
    assert f"This run starts afresh in {beside}." in messages.text
    assert list(train(ranks, other | {"trainer.total_training_steps": 2})) == [2]
    assert (steps_in(usual), steps_in(beside), len(read_rows(beside / "metrics.jsonl"))) == ([1, 2, 3], [1, 2], 2)

    assert checkpoints_of(toy_settings(tmp_path, default), usual).latest == usual / "global_step_3"
    same_size = toy_settings(tmp_path, default | {"A.model.path": str(tiny(seed=1))})
    assert checkpoints_of(same_size, usual).latest is None
