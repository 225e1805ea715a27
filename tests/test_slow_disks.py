"""A save or a resume that moves is no stall, however long it takes. One that hangs is."""

import os
import threading
import time
from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from support.models import VOCABULARY, tiny
from support.runs import toy_settings, train
from support.workers import AnyGroup, inside, start_actor
from verl_like.checkpoints import run_folder
from verl_like.controller import ResourcePool
from verl_like.errors import RunError, WorkerError
from verl_like.models import export
from verl_like.models.source import ModelSource
from verl_like.planning.plan import ModelPlan
from verl_like.sharded import disk_progress
from verl_like.workers.frozen import ReferenceWorker

STALL_SECONDS = 3
PHASES = {
    "writing": (torch, "save"),
    "writing in the background": (torch, "save"),
    "staging": (BlockingAsyncStager, "stage"),
    "loading": (torch, "load"),
    "loading the reference": (torch, "load"),
}


@contextmanager
def replaced_on_rank(ranks, owner, name, wrap):
    """`wrap(rank, original)` gives the replacement."""

    def replace(rank):
        rank.original = getattr(owner, name)
        setattr(owner, name, wrap(rank, rank.original))

    inside(ranks, replace)
    try:
        yield
    finally:
        inside(ranks, lambda rank: setattr(owner, name, rank.original))


def save(actor, folder, contents=("model",), background=False):
    actor.start_saving(folder, contents, background)
    assert actor.finish_saving() == [None]


def go_through(ranks, phase, folder, before_each_tensor):
    def wrap(rank, original):
        def hooked(*arguments, **keywords):
            for _ in arguments[1] if phase == "staging" else range(1):
                before_each_tensor(rank)
            return original(*arguments, **keywords)

        return hooked

    role = start_actor(ranks, tiny())
    if phase.startswith("loading"):
        save(role, folder)
    if phase == "loading the reference":
        role = AnyGroup(ranks, "reference", ReferenceWorker, ModelSource(str(tiny())), ModelPlan(), VOCABULARY, 1.0)
    with replaced_on_rank(ranks, *PHASES[phase], wrap):
        if phase.startswith("loading"):
            role.load(folder, ["model"])
        else:
            save(role, folder, background=phase != "writing")


@pytest.mark.parametrize("phase", PHASES)
def test_a_rank_shows_progress_from_tensor_to_tensor(pool, tmp_path, phase):
    ranks = pool(1)
    inside(ranks, lambda rank: setattr(rank, "counts", []))
    go_through(ranks, phase, tmp_path, lambda rank: rank.counts.append(rank.progress))
    (counts,) = inside(ranks, lambda rank: rank.counts)
    assert len(counts) > 20
    # A buffer takes the smallest tensors without a call to the disk.
    assert all(earlier < later for earlier, later in pairwise(counts[::5]))


@pytest.mark.slow
@pytest.mark.parametrize("phase", PHASES)
def test_a_phase_that_outlasts_the_stall_timeout_ends_well(pool, tmp_path, monkeypatch, phase):
    ranks = pool(1)
    monkeypatch.setattr(ranks, "stall_timeout", STALL_SECONDS)
    started = time.monotonic()
    go_through(ranks, phase, tmp_path, lambda rank: time.sleep(0.3))
    assert time.monotonic() - started > 2 * STALL_SECONDS


@pytest.mark.slow
def test_an_export_whose_one_file_outlasts_the_stall_timeout_ends_well(pool, tmp_path, monkeypatch):
    def slowly(rank, save_file):
        def write(tensors, path, metadata):
            with path.open("wb", buffering=0) as file:
                file.truncate(2**20)  # as safetensors does
                for _ in range(20):
                    file.write(bytes(2**13))
                    time.sleep(0.4)
            save_file(tensors, path, metadata)

        return write

    ranks = pool(1)
    actor = start_actor(ranks, tiny())
    monkeypatch.setattr(ranks, "stall_timeout", STALL_SECONDS)
    with replaced_on_rank(ranks, export, "save_file", slowly):
        save(actor, tmp_path, ["hf_model"])
    assert (tmp_path / "huggingface/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name"), [(os, "fsync"), (export, "save_file")])
def test_a_save_that_hangs_on_a_rank_is_a_stall(cluster, tmp_path, owner, name):
    with ResourcePool("cpu", 1, 1, stall_timeout=STALL_SECONDS) as ranks:
        actor = start_actor(ranks, tiny())
        inside(ranks, lambda rank: setattr(owner, name, lambda *arguments, **keywords: time.sleep(1000)))
        with pytest.raises(WorkerError, match=r"Stalled in actor\.\w+_saving"):
            save(actor, tmp_path, ["model", "hf_model"], background=True)


def test_one_large_tensor_is_written_synced_and_read_in_pieces(tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(disk_progress, "PIECE_BYTES", 2**16)
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append("fsync"))
    files = disk_progress.TickingFileSystem(lambda: events.append("tick"))
    data = os.urandom(4 * 2**16)
    with files.create_stream(tmp_path / "tensor", "wb") as stream:
        stream.write(data)
    assert events == ["fsync", "tick"] * 4
    events.clear()
    with files.create_stream(tmp_path / "tensor", "rb") as stream:
        assert stream.read(len(data)) == data
    assert events == ["tick"] * 4


def test_publishing_may_be_slow_but_may_not_hang(pool, tmp_path, monkeypatch):
    ranks = pool(1)
    saving = {"trainer.save_freq": 1, "trainer.stall_timeout": 1, "trainer.total_training_steps": 1}
    monkeypatch.setattr(run_folder, "_flush", lambda path: time.sleep(0.15))
    train(ranks, toy_settings(tmp_path, saving))
    assert len(list((tmp_path / "run/global_step_1").rglob("*"))) * 0.15 > 1

    released = threading.Event()
    monkeypatch.setattr(run_folder, "_flush", lambda path: released.wait(20))
    with pytest.raises(RunError, match=r"Stalled in publishing the checkpoint of step 2.*trainer\.stall_timeout"):
        train(ranks, toy_settings(tmp_path, saving | {"trainer.total_training_steps": 2}))
    assert not (tmp_path / "run/global_step_2").exists()
    released.set()


def test_a_download_on_a_rank_shows_progress_while_bytes_arrive(pool, tmp_path):
    def load_from_a_slow_hub(rank):
        from verl_like.models import hub, source

        ticks = []

        def download(repository, **patterns):
            arriving = tmp_path / "models--org--slow/blobs/weights.incomplete"
            arriving.parent.mkdir(parents=True, exist_ok=True)
            before, deadline = rank.progress, time.monotonic() + 5
            while not ticks and rank.progress < before + 2 and time.monotonic() < deadline:
                with arriving.open("ab") as file:
                    file.write(bytes(8192))
                time.sleep(0.05)
            ticks.append(rank.progress - before)
            return folder

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hub, "download_files", download)
            patch.setattr(source.constants, "HF_HUB_CACHE", str(tmp_path))
            ReferenceWorker(rank, ModelSource("org/slow"), ModelPlan(), VOCABULARY, 1.0)
        return ticks[0]

    folder = tiny()
    assert inside(pool(1), load_from_a_slow_hub)[0] >= 2
