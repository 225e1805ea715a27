"""Saving, resuming and pruning."""

import json
import os
import pickle
import shutil

import pytest

from support.batches import assert_equal
from support.marks import slow_except
from support.models import tiny
from support.runs import column, resumed_from, saved_tensors, toy_settings, train
from support.workers import inside
from verl_like.checkpoints import run_folder
from verl_like.checkpoints.run_folder import RunFolder
from verl_like.errors import InputError, RunError
from verl_like.models.plain import plain_model
from verl_like.sharded import disk_progress
from verl_like.workers.device import DeviceWorker

PPO = {
    "algorithm": {"adv_estimator": "gae", "use_kl_in_reward": True, "kl_ctrl": {"type": "adaptive", "horizon": 20}},
    "data.train_batch_size": 2,
    "A.actor.optim.lr_scheduler_type": "cosine",
    "trainer": {"total_training_steps": None, "total_epochs": 2, "save_freq": 1},
}
SAVING = {"trainer.save_freq": 1}


def names(folder):
    return sorted(path.name for path in folder.glob("global_step_*"))


@pytest.fixture(scope="module")
def whole_run(shared_pools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    with shared_pools(2).borrowed() as ranks:
        return folder / "run", train(ranks, toy_settings(folder, PPO))


@pytest.mark.parametrize("step", [3, 4], ids=["within an epoch", "at its end"])
def test_a_resumed_run_is_the_uninterrupted_one(pool, tmp_path, whole_run, step):
    folder, expected = whole_run
    shutil.copytree(folder / f"global_step_{step}", tmp_path / f"run/global_step_{step}")
    found = train(pool(2), toy_settings(tmp_path, PPO))
    assert list(found) == list(range(step + 1, 9))
    for name in ("critic/score/mean", "actor/lr", "actor/reward_kl_penalty", "actor/reward_kl_penalty_coeff"):
        assert column(found, name) == column(expected, name)[step:]
    for role in ("actor", "critic"):
        assert_equal(*(saved_tensors(run / "global_step_8" / role) for run in (tmp_path / "run", folder)), 0)
    assert (tmp_path / "run/latest_checkpointed_iteration.txt").read_text() == "8"


@pytest.mark.parametrize("ranks", slow_except([1, 3], 1))
def test_a_checkpoint_of_two_ranks_gives_the_same_next_step_on_others(pool, tmp_path, whole_run, ranks):
    folder, expected = whole_run
    found = train(pool(ranks), toy_settings(tmp_path, PPO | resumed_from(folder / "global_step_7")))
    for name in ("critic/score/mean", "actor/grad_norm", "critic/grad_norm"):
        assert found[8][name] == pytest.approx(expected[8][name], rel=1e-4)
    for role in ("actor", "critic"):
        assert_equal(*(saved_tensors(run / "global_step_8" / role) for run in (tmp_path / "run", folder)))


def test_changed_settings_are_named_and_another_model_is_refused(tmp_path, whole_run, messages):
    settings = PPO | resumed_from(whole_run[0] / "global_step_2") | {"trainer.dry_run": True}
    train(None, toy_settings(tmp_path, settings | {"A.rollout.n": 5}))
    assert "actor_rollout_ref.rollout.n was 4, and is 5" in messages.text
    with pytest.raises(InputError, match="holds another model"):
        train(None, toy_settings(tmp_path, settings | {"A.model.path": str(tiny("llama"))}))


def test_only_so_many_checkpoints_are_kept_of_each_role(pool, tmp_path):
    keeping = {"trainer.max_actor_ckpt_to_keep": 2, "trainer.max_critic_ckpt_to_keep": 1, "trainer.total_epochs": 1}
    train(pool(1), toy_settings(tmp_path, PPO | keeping))
    assert names(tmp_path / "run") == ["global_step_3", "global_step_4"]
    assert sorted(os.listdir(tmp_path / "run/global_step_3")) == ["actor", "state.json"]
    (record,) = (json.loads(path.read_text()) for path in (tmp_path / "run/runs").iterdir())
    assert record["settings"]["data"]["train_batch_size"] == 2
    assert {"torch", "ray", "transformers"} <= record["versions"].keys()


@pytest.mark.parametrize("role", slow_except(["actor", "critic"], "critic"))
def test_a_full_disk_leaves_the_previous_checkpoint_whole_and_says_so(pool, tmp_path, whole_run, role):
    shutil.copytree(whole_run[0] / "global_step_2", tmp_path / "run/global_step_2")
    settings, ranks = toy_settings(tmp_path, PPO | {"trainer.max_actor_ckpt_to_keep": 1}), pool(2)

    def fill_disk(rank):
        rank.file_class = original = disk_progress.TickingFile
        full = f"{role}/state/__1_"  # only the second rank's file
        disk_progress.TickingFile = lambda path, mode, tick: original(
            "/dev/full" if full in str(path) and "w" in mode else path, mode, tick
        )

    def free_disk(rank):
        disk_progress.TickingFile = rank.file_class

    inside(ranks, fill_disk)
    try:
        with pytest.raises(RunError, match=r"Saving step 3 failed.*No space left.*global_step_2 is whole"):
            train(ranks, settings)
    finally:
        inside(ranks, free_disk)
    assert names(tmp_path / "run") == ["global_step_2"]
    assert column(train(ranks, settings), "actor/grad_norm") == column(whole_run[1], "actor/grad_norm")[2:]


def test_a_half_written_checkpoint_is_never_chosen(pool, tmp_path, whole_run):
    shutil.copytree(whole_run[0] / "global_step_6", tmp_path / "run/global_step_6")
    shutil.copytree(whole_run[0] / "global_step_7/actor", tmp_path / "run/global_step_7.unfinished/actor")
    assert list(train(pool(1), toy_settings(tmp_path, PPO))) == [7, 8]
    assert names(tmp_path / "run") == [f"global_step_{step}" for step in (6, 7, 8)]


def test_starting_afresh_sets_old_checkpoints_aside(pool, tmp_path, whole_run):
    for step in (1, 8):
        shutil.copytree(whole_run[0] / f"global_step_{step}", tmp_path / f"run/global_step_{step}")
    train(
        pool(1),
        toy_settings(tmp_path, SAVING | {"trainer.resume_mode": "disable", "trainer.max_actor_ckpt_to_keep": 1}),
    )
    assert names(tmp_path / "run") == ["global_step_2"]
    assert names(next((tmp_path / "run").glob("superseded_*"))) == ["global_step_1", "global_step_8"]


def test_contents_choose_what_is_saved_and_loaded(pool, tmp_path):
    weights_only = SAVING | {"A.actor.checkpoint.save_contents": ["model"]}
    train(pool(1), toy_settings(tmp_path, weights_only))
    assert all(name.startswith("model.") for name in saved_tensors(tmp_path / "run/global_step_2/actor"))
    longer = {"trainer.total_training_steps": 3}
    with pytest.raises(InputError, match=r"holds no optimizer.*load_contents"):
        train(None, toy_settings(tmp_path, longer))
    assert list(train(pool(1), toy_settings(tmp_path, weights_only | longer))) == [3]


def test_loading_runs_no_pickled_code(pool, tmp_path, whole_run):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    checkpoint = shutil.copytree(whole_run[0] / "global_step_2", tmp_path / "run/global_step_2")
    (checkpoint / "actor/state/.metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match="mkdir, which a checkpoint has no use for"):
        train(pool(1), toy_settings(tmp_path, PPO))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("text", "message"), [('{"format_version": 99}', "format 99"), ('{"format', "is damaged")])
def test_an_unreadable_state_is_refused(tmp_path, text, message):
    (tmp_path / "run/global_step_1").mkdir(parents=True)
    (tmp_path / "run/global_step_1/state.json").write_text(text)
    with pytest.raises(InputError, match=message):
        train(None, toy_settings(tmp_path))


@pytest.mark.parametrize("mode", ["auto", "disable"])
def test_a_folder_that_verl_wrote_is_refused_and_untouched(tmp_path, mode):
    (tmp_path / "run/global_step_5").mkdir(parents=True)
    (tmp_path / "run/global_step_5/data.pt").touch()
    with pytest.raises(InputError, match="global_step_5 was written by verl"):
        train(None, toy_settings(tmp_path, SAVING | {"trainer.resume_mode": mode}))
    assert [path.name for path in (tmp_path / "run").rglob("*")] == ["global_step_5", "data.pt"]


def test_a_live_run_locks_its_folder(tmp_path):
    other = RunFolder(str(tmp_path / "run"))
    other.lock()
    with pytest.raises(InputError, match=f"in use by another run .process {os.getpid()}"):
        train(None, toy_settings(tmp_path, SAVING))


def test_a_disk_without_room_is_refused_with_both_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder.shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(2**20, 0, 2**20))
    with pytest.raises(InputError, match=r"needs 0.00\d+ GiB, and .* has 0.000977 GiB free"):
        train(None, toy_settings(tmp_path, SAVING))


def test_a_folder_that_a_rank_cannot_see_is_refused(pool, tmp_path, monkeypatch):
    monkeypatch.setattr("verl_like.checkpoints.saving.VISIBLE_WITHIN_SECONDS", 0)
    ranks = pool(2)

    def blind_the_second(rank):
        rank.can_see = DeviceWorker.can_see
        if rank.index == 1:
            DeviceWorker.can_see = lambda self, path: False

    def restore(rank):
        DeviceWorker.can_see = rank.can_see

    inside(ranks, blind_the_second)
    try:
        with pytest.raises(InputError, match=r"1 of 2 ranks see .*; rank 1 does not"):
            train(ranks, toy_settings(tmp_path, SAVING))
    finally:
        inside(ranks, restore)


def test_format_1_resumes(pool, tmp_path, whole_run):
    """Released checkpoints look like this. Whatever changes it needs a new format version, and a migration."""
    folder = shutil.copytree(whole_run[0] / "global_step_7", tmp_path / "run/global_step_7")
    weights = dict(plain_model(tiny()).named_parameters())
    prefixes = ("model", "optimizer.exp_avg", "optimizer.exp_avg_sq")
    assert set(saved_tensors(folder / "actor")) == {
        "optimizer.updates",
        *(f"{p}.{w}" for p in prefixes for w in weights),
    }
    size, contents = sum(weight.numel() for weight in weights.values()), ["model", "optimizer", "extra"]
    progress = {"run_id": "abc", "step": 7, "position": {"epoch": 1, "offset": 6}, "kl_coefficient": 0.25}
    state = {
        "format_version": 1,
        "progress": progress | {"skipped_updates": {"actor": 0, "critic": 0}},
        "roles": {
            "actor": {"contents": contents, "parameters": size},
            "critic": {"contents": contents, "parameters": size + 129},
        },
        "settings": {"data": {"train_batch_size": 2}},
        "versions": {"verl_like": "0.1.0"},
    }
    (folder / "state.json").write_text(json.dumps(state))
    ((step, metrics),) = train(pool(1), toy_settings(tmp_path, PPO)).items()
    assert (step, metrics["training/epoch"], metrics["actor/reward_kl_penalty_coeff"]) == (8, 1, 0.25)
    assert metrics["critic/score/mean"] == whole_run[1][8]["critic/score/mean"]
