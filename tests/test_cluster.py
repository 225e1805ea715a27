"""Jobs on two nodes that scripts/start_node.sh started earlier, on fresh accounts and with authentication on."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from support.batches import assert_equal
from support.nodes import free_port, fresh_account, ray_on_one_machine
from support.runs import (
    REWARD,
    ROOT,
    Command,
    arguments_of,
    column,
    parse_steps,
    saved_tensors,
    toy_settings,
    train,
)
from verl_like.checkpoints.run_folder import RunFolder

pytestmark = pytest.mark.slow
ONE_THREAD = {"ray_kwargs.ray_init.runtime_env.env_vars.OMP_NUM_THREADS": 1}  # as on the shared pools
READS_A_VARIABLE = f"""{REWARD}
import os
score = compute_score
def compute_score(**row):
    return {{"score": score(**row), "late": int(os.environ["LATE"])}}
"""


class Cluster:
    """Each node has an account of its own, as where no home folder is shared."""

    def __init__(self, folder, stack):
        self._folder = folder
        self._stack = stack
        self._machine = stack.enter_context(ray_on_one_machine())
        port = free_port()
        dashboard_port = free_port()
        self.address = f"127.0.0.1:{port}"
        self.dashboard = f"http://127.0.0.1:{dashboard_port}"
        head_account = self.account()
        self.head = self._start(head_account, "--head", f"--port={port}", f"--dashboard-port={dashboard_port}")
        self.token = {"RAY_AUTH_TOKEN": self.ray(head_account, "get-auth-token")}
        self.second = self.add_node()

    def account(self):
        return self._machine | fresh_account(self._folder)

    def client(self):
        return self.account() | self.token | {"RAY_ADDRESS": self.dashboard}

    def add_node(self):
        return self._start(self.account() | self.token, f"--address={self.address}")

    def submit(self, settings, environment=None):
        arguments = [ROOT / "scripts/submit.sh", *arguments_of(settings)]
        return Command(self._folder, arguments, environment or self.client())

    def ray(self, environment, *arguments):
        return subprocess.check_output(["ray", *arguments], env=os.environ | environment, text=True)

    def _start(self, environment, *options):
        node = self._stack.enter_context(Command(self._folder, [ROOT / "scripts/start_node.sh", *options], environment))
        node.wait_for("Ray runtime started")
        return node


@contextlib.contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)


def test_a_stopped_job_leaves_a_checkpoint_that_resumes(two_nodes, pool, tmp_path):
    changes = {"trainer.nnodes": 2, "trainer.save_freq": 1000, "trainer.total_training_steps": 1000}
    with two_nodes.submit(toy_settings(tmp_path, changes | ONE_THREAD)) as job:
        job.wait_for("step:2 ")
        ranks = [process for node in (two_nodes.head, two_nodes.second) for process in node.ranks()]
        assert len(ranks) == 2
        with frozen(ranks[0]):  # the save takes longer than the 3 s that Ray gives a job by default
            two_nodes.ray(two_nodes.client(), "job", "stop", "--no-wait", re.search(r"raysubmit_\w+", job.output)[0])
            time.sleep(8)
        job.status()
    assert "SIGTERM: stopping after step" in job.output
    (stopped_at,) = RunFolder(str(tmp_path / "run")).steps()

    last = stopped_at + 2
    changes |= {"trainer.total_training_steps": last}
    with two_nodes.submit(toy_settings(tmp_path, changes | ONE_THREAD)) as job:
        assert job.status() == 0, job.output
    assert list(parse_steps(job.output)) == [last - 1, last]
    train(pool(2), toy_settings(tmp_path / "whole", changes | {"trainer.nnodes": 1}))
    checkpoint = f"run/global_step_{last}/actor"
    assert_equal(saved_tensors(tmp_path / checkpoint), saved_tensors(tmp_path / "whole" / checkpoint), 0)


def test_a_job_saves_on_sigterm_to_every_process_of_its_cluster(tmp_path):
    """The signal ends the dashboard's log stream. So this has a cluster of its own, and looks only at the files."""
    changes = {"trainer": {"nnodes": 2, "save_freq": 1000, "total_training_steps": 1000}}
    with contextlib.ExitStack() as stack:
        nodes = Cluster(tmp_path, stack)
        job = stack.enter_context(nodes.submit(toy_settings(tmp_path, changes)))
        job.wait_for("step:2 ")
        nodes.head.signal_all(signal.SIGTERM)
        nodes.second.signal_all(signal.SIGTERM)
        folder = RunFolder(str(tmp_path / "run"))
        nodes.head.wait_until(folder.steps, seconds=120)
    (saved,) = folder.steps()
    assert 2 <= saved < 1000


def test_without_the_token_a_job_and_a_run_are_refused(two_nodes, tmp_path):
    settings = toy_settings(tmp_path)
    with two_nodes.submit(settings, two_nodes.account() | {"RAY_ADDRESS": two_nodes.dashboard}) as job:
        assert job.status() != 0
    assert "RAY_AUTH_TOKEN" in job.output
    stranger = two_nodes.account() | {"RAY_ADDRESS": two_nodes.address}
    with Command.module(tmp_path, settings, environment=stranger) as command:
        assert command.status() == 2, command.output
    assert "Set RAY_AUTH_TOKEN" in command.output


def test_a_submitted_job_survives_the_loss_and_return_of_a_node(two_nodes, pool, tmp_path):
    changes = {"trainer": {"nnodes": 2, "n_gpus_per_node": 1, "save_freq": 2, "total_training_steps": 30}}
    patient = {"trainer.max_restarts": 1, "trainer.resource_timeout": 200}
    with two_nodes.submit(toy_settings(tmp_path, changes | patient | ONE_THREAD)) as job:
        job.wait_for("step:5 ")
        two_nodes.second.signal_all(signal.SIGKILL)
        job.wait_for("Restart 1 of 1")
        two_nodes.second = two_nodes.add_node()
        assert job.status() == 0, job.output
    assert "2 node(s) x 1 CPU" in job.output
    assert "Resuming from" in job.output
    train(pool(2), toy_settings(tmp_path / "whole", changes | {"trainer.nnodes": 1}))
    assert_equal(*(saved_tensors(folder / "run/global_step_30/actor") for folder in (tmp_path, tmp_path / "whole")), 0)


def test_every_worker_of_a_running_cluster_gets_the_declared_variables_and_the_interface_of_its_node(
    two_nodes, tmp_path
):
    changes = {"trainer": {"nnodes": 2, "forward_env": ["LATE"], "total_training_steps": 1, "save_freq": 1}}
    program = f"""
import json, sys, ray
from support.workers import inside
from verl_like.config import load_config
from verl_like.controller import ResourcePool, connect
from verl_like.trainer.ppo_job import PpoJob
from verl_like.trainer.run import run

def seen(rank):
    import os
    variables = [os.environ.get(name) for name in ("LATE", "UNDECLARED", "GLOO_SOCKET_IFNAME")]
    return variables, ray.get_runtime_context().get_node_id()

config = load_config({toy_settings(tmp_path, changes, READS_A_VARIABLE)!r})
with connect(nodes=2), ResourcePool.of(config) as pool:
    run(config, PpoJob, pool)
    print("seen", json.dumps(inside(pool, seen)))
"""
    late = {"RAY_ADDRESS": two_nodes.address, "LATE": "7", "UNDECLARED": "1"}
    with Command(tmp_path, [sys.executable, "-c", program], two_nodes.client() | late) as command:
        assert command.status() == 0, command.output
    assert column(parse_steps(command.output), "reward/late/mean") == [7]
    first, second = json.loads(command.output.partition("seen ")[2].splitlines()[0])
    assert first[0] == second[0] == ["7", None, "lo"]
    assert first[1] != second[1]
    assert (tmp_path / "run/global_step_1/state.json").exists()
