"""A command starts its ranks before it has imported torch, where there are cores to spare."""

import gc
import importlib
import sys

import pytest

from support.runs import Command, arguments_of, parse_steps, toy_settings
from verl_like.config import load_config
from verl_like.garbage import uncollected_imports
from verl_like.trainer import pool_sources

WITH_MANY_CORES = """
import sys
from verl_like.commands.cli import run_command
from verl_like.commands.main_ppo import main
from verl_like.controller import ResourcePool
from verl_like.trainer import pool_sources

pool_sources.CORES_FOR_A_HEAD_START = 1
start_ranks = ResourcePool._start_ranks

def start_and_say(pool):
    start_ranks(pool)
    print("Ranks start,", "with" if "torch" in sys.modules else "without", "torch.", flush=True)

ResourcePool._start_ranks = start_and_say
run_command(main)
"""


def finished(folder, changes):
    arguments = [sys.executable, "-c", WITH_MANY_CORES, *arguments_of(toy_settings(folder, changes))]
    with Command(folder, arguments) as command:
        return command.status(), command.output


def test_the_ranks_that_started_early_train(tmp_path):
    status, output = finished(tmp_path, {"trainer.total_training_steps": 1})
    assert status == 0, output
    assert output.count("Ranks start") == 1
    assert "Ranks start, without torch." in output
    assert list(parse_steps(output)) == [1]


def test_garbage_is_collected_again_after_an_import_that_failed():
    with pytest.raises(ImportError), uncollected_imports():
        assert not gc.isenabled()
        importlib.import_module("verl_like.missing")
    gc.unfreeze()
    assert gc.isenabled()


@pytest.mark.slow
def test_bad_data_is_named_before_a_lack_of_devices(tmp_path):
    changes = {"data.train_files": "missing.jsonl", "trainer.device": "cuda", "trainer.n_gpus_per_node": 64}
    status, output = finished(tmp_path, changes)
    assert status == 2
    assert "missing.jsonl" in output
    assert "GPUs" not in output


@pytest.mark.parametrize("changes", [{"trainer.dry_run": True}, {"ray_kwargs.ray_init.address": "127.0.0.1:1"}])
def test_a_dry_run_and_a_shared_cluster_get_no_head_start(tmp_path, monkeypatch, changes):
    monkeypatch.setattr(pool_sources, "CORES_FOR_A_HEAD_START", 1)
    connections = []
    monkeypatch.setattr(pool_sources, "connect", lambda *arguments: connections.append(arguments))
    pool_sources.EarlyPool().start(load_config(toy_settings(tmp_path, changes)))
    assert connections == []
