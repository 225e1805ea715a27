"""The command as a process: signals, restarts, and what it leaves behind."""

import ipaddress
import random
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.batches import assert_equal
from support.runs import REWARD, Command, column, parse_steps, saved_tensors, toy_settings, train, write_rows
from support.vision import pictured_rows, tiny_vlm
from verl_like.checkpoints.run_folder import RunFolder

SAVING = {"trainer.save_freq": 1, "trainer.max_actor_ckpt_to_keep": 1, "A.actor.ppo_mini_batch_size": 2}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # as on the shared pools: the order of a sum depends on the threads
# It holds the run in the step after the file `pause` appears.
PAUSING = f"""{REWARD}
import os, time
score = compute_score
def compute_score(**row):
    while os.path.exists("pause"):
        open("paused", "w").close()
        time.sleep(0.05)
    return score(**row)
"""


def start(folder, changes, reward=REWARD):
    settings = toy_settings(folder, changes | {"ray_kwargs.ray_init.runtime_env.env_vars": ONE_THREAD}, reward)
    return Command.module(folder, settings)


def assert_ends_like_an_uninterrupted_run(ranks, folder, changes):
    last = f"run/global_step_{changes['trainer.total_training_steps']}/actor"
    train(ranks, toy_settings(folder / "whole", changes))
    assert_equal(saved_tensors(folder / last), saved_tensors(folder / "whole" / last), 0)


def pause(command, folder):
    (folder / "pause").touch()
    command.wait_until((folder / "paused").exists)


def last_checkpoint(verb, command):
    return max(map(int, re.findall(rf"{verb} .*global_step_(\d+)\.", command.output)), default=0)


@pytest.mark.parametrize(("kills", "ranks"), [(2, 1), pytest.param(20, 2, marks=pytest.mark.slow)])
def test_killed_at_random_moments_a_run_ends_with_the_same_weights(pool, tmp_path, kills, ranks):
    changes = SAVING | {"trainer.total_training_steps": 6 * kills + 4, "trainer.n_gpus_per_node": ranks}
    draw, saved = random.Random(0), 0
    for kill in range(kills):
        with start(tmp_path, changes) as command:
            command.wait_for("step:")
            command.family()
            assert last_checkpoint("Resuming from", command) >= saved
            if kill % 2:
                command.wait_for("Saved ")  # on a slow disk, this comes long after the step's metrics
                command.wait_until(lambda: any(tmp_path.glob("run/*.unfinished")))
            time.sleep(draw.uniform(0, 0.03 if kill % 2 else 0.6))
            # The driver alone is killed: all that it started must notice.
            command.process.kill()
            assert command.status() == -signal.SIGKILL
        saved = max(saved, last_checkpoint("Saved", command))
    assert saved > 0
    assert min(train(pool(ranks), toy_settings(tmp_path, changes))) > saved
    assert_ends_like_an_uninterrupted_run(pool(ranks), tmp_path, changes)


def test_a_run_restarts_after_a_dead_worker_and_saves_on_sigterm_to_every_process(pool, tmp_path):
    """One process shows both, because starting it takes most of the time."""
    rarely_saving = {"trainer.save_freq": 10000}
    train(pool(1), toy_settings(tmp_path, rarely_saving | {"trainer.total_training_steps": 2}))
    endless = rarely_saving | {"trainer.total_training_steps": 10000, "trainer.max_restarts": 1}
    with start(tmp_path, endless, PAUSING) as command:
        command.wait_for("step:3 ")
        (worker,) = command.ranks()
        worker.kill()
        command.wait_until(lambda: "step:3 " in command.output.partition("Restart 1 of 1, from ")[2])
        pause(command, tmp_path)
        command.signal_all(signal.SIGTERM)
        assert command.status(60) == 143, command.output
    assert "Rank 0 died in" in command.output
    done = max(parse_steps(command.output.partition("Restart 1 of 1")[2]))
    assert list(RunFolder(str(tmp_path / "run")).steps()) == [2, done]

    longer = rarely_saving | {"trainer.total_training_steps": done + 1}
    assert list(train(pool(1), toy_settings(tmp_path, longer))) == [done + 1]
    assert_ends_like_an_uninterrupted_run(pool(1), tmp_path, longer)


def test_the_embedded_cluster_stays_on_loopback_and_is_gone_after_ctrl_c(tmp_path):
    settings = toy_settings(tmp_path, {"trainer.total_training_steps": 10000, "trainer.n_gpus_per_node": 2})
    unset = ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME", "RAY_USAGE_STATS_ENABLED"]
    command_line = ["env", *(f"--unset={name}" for name in unset), sys.executable, "-m", "trainer.main_ppo"]
    with Command(tmp_path, command_line + [f"{key}={value}" for key, value in settings.items()]) as command:
        command.wait_for("step:1 ")
        family = command.family()
        assert not [process for process in family if "dashboard/dashboard.py" in " ".join(process.cmdline())]
        sockets = [found for process in family for found in process.net_connections("tcp")]
        assert len(sockets) > 10
        for address in (ipaddress.ip_address(end.ip) for found in sockets for end in (found.laddr, found.raddr) if end):
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, sockets
        command.process.send_signal(signal.SIGINT)
        assert command.status(60) == 130
    assert "Nothing will be saved" in command.output
    assert "Traceback" not in command.output


@pytest.mark.slow
def test_a_dead_worker_is_replaced_once_and_then_ends_the_run(tmp_path):
    def kill_the_worker():
        (worker,) = command.ranks()
        worker.kill()

    with start(tmp_path, SAVING | {"trainer.total_training_steps": 10000, "trainer.max_restarts": 1}) as command:
        command.wait_for("step:3 ")
        kill_the_worker()
        command.wait_until(lambda: "step:" in command.output.partition("Restart 1 of 1, from ")[2])
        kill_the_worker()
        assert command.status(60) == 1
    assert command.output.count("Rank 0 died in") == 2
    assert "Resuming from" in command.output


@pytest.mark.slow
def test_memory_and_processes_stay_flat(pool, tmp_path):
    steps = 200
    reward = f"""{REWARD}
import psutil
score = compute_score
def compute_score(**row):
    driver = psutil.Process().parent()
    return {{"score": score(**row), "driver": driver.memory_info().rss / 2**20, "files": driver.num_fds()}}
"""
    ranks, children = pool(1), len(psutil.Process().children())
    rows = write_rows(tmp_path / "rows.jsonl", pictured_rows(tmp_path))
    images = {"A.model.path": str(tiny_vlm()), "data.train_files": rows, "data.max_prompt_length": 64}
    changes = images | SAVING | {"trainer.total_training_steps": steps, "trainer.save_freq": 5}
    found = train(ranks, toy_settings(tmp_path, changes, reward))
    growth = {
        name: min(values[-10:]) - max(values[10:20]) for name in found[1] if len(values := column(found, name)) == steps
    }
    assert growth["perf/cpu_memory_used_gb"] * 1024 < 20
    assert growth["reward/driver/mean"] < 10
    assert growth["reward/files/mean"] <= 0
    assert len(psutil.Process().children()) == children


def test_checking_the_settings_imports_no_torch_and_bad_ones_give_one_message():
    def run(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "trainer.main_ppo", "actor_rollout_ref.model.path=/none"]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        assert " torch" not in done.stderr
        return done.returncode, [line for line in done.stderr.splitlines() if not line.startswith("import time")]

    assert run("trainer.dry_run=config") == (0, [])
    assert run("+trainer.save_frq=5") == (
        2,
        ["Error: trainer.save_frq is not a setting. The nearest one is trainer.save_freq."],
    )
