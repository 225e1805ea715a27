"""A job on a cluster of two nodes that was started earlier."""

import contextlib
import json
import socket
import sys
import tempfile

import pytest

from support.batches import assert_equal
from support.runs import REWARD, ROOT, Command, arguments_of, column, parse_steps, saved_tensors, toy_settings, train

# The switch that binds Ray to 127.0.0.1 also makes its command refuse a second node, so the command alone ignores it.
RAY = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""
READS_A_VARIABLE = f"""{REWARD}
import os
score = compute_score
def compute_score(**row):
    return {{"score": score(**row), "late": int(os.environ["LATE"])}}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def two_nodes(tmp_path):
    """The head's addresses, the second node, and a function that starts another."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or the head would ask cloud metadata addresses
    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}
    environment = quiet | {"HOME": str(tmp_path), "RAY_AUTH_MODE": "disabled", "RAY_enable_worker_prestart": "0"}
    port, jobs = free_port(), free_port()
    with contextlib.ExitStack() as stack:
        environment["RAY_TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))

        def start(*options):
            shared = ["--block", "--num-cpus=1", "--object-store-memory=100000000", "--node-ip-address=127.0.0.1"]
            agent = f"--dashboard-agent-listen-port={free_port()}"
            node = stack.enter_context(
                Command(
                    tmp_path,
                    [sys.executable, "-c", RAY, "start", *shared, agent, *options],
                    environment | {"PYTHONUNBUFFERED": "1"},
                )
            )
            node.wait_for("Ray runtime started")
            return node

        def add_node():
            return start(f"--address=127.0.0.1:{port}", "--min-worker-port=0", "--max-worker-port=0")

        start("--head", f"--port={port}", f"--dashboard-port={jobs}", f"--ray-client-server-port={free_port()}")
        yield environment, f"127.0.0.1:{port}", f"http://127.0.0.1:{jobs}", add_node(), add_node


@pytest.mark.slow
def test_a_submitted_job_survives_the_loss_and_return_of_a_node(two_nodes, pool, tmp_path):
    environment, _, jobs, second, add_node = two_nodes
    changes = {"trainer": {"nnodes": 2, "n_gpus_per_node": 1, "save_freq": 2, "total_training_steps": 30}}
    patient = {
        "trainer.max_restarts": 1,
        "trainer.resource_timeout": 200,
        "ray_kwargs.ray_init.runtime_env.env_vars.OMP_NUM_THREADS": 1,
    }
    arguments = [str(ROOT / "scripts/submit.sh"), *arguments_of(toy_settings(tmp_path, changes | patient))]
    with Command(tmp_path, arguments, environment | {"RAY_ADDRESS": jobs, "PYTHONUNBUFFERED": "1"}) as job:
        job.wait_for("step:5 ")
        second.signal_all(9)
        job.wait_for("Restart 1 of 1")
        add_node()
        assert job.status() == 0, job.output
    assert "2 node(s) x 1 CPU" in job.output
    assert "Resuming from" in job.output
    train(pool(2), toy_settings(tmp_path / "whole", changes | {"trainer.nnodes": 1}))
    assert_equal(*(saved_tensors(folder / "run/global_step_30/actor") for folder in (tmp_path, tmp_path / "whole")), 0)


@pytest.mark.slow
def test_declared_variables_reach_every_worker_of_a_running_cluster(two_nodes, tmp_path):
    environment, address, *_ = two_nodes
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
    return os.environ.get("LATE"), os.environ.get("UNDECLARED"), ray.get_runtime_context().get_node_id()

config = load_config({toy_settings(tmp_path, changes, READS_A_VARIABLE)!r})
with connect(nodes=2), ResourcePool.of(config) as pool:
    run(config, PpoJob, pool)
    print("seen", json.dumps(inside(pool, seen)))
"""
    late = {"RAY_ADDRESS": address, "LATE": "7", "UNDECLARED": "1"}
    with Command(tmp_path, [sys.executable, "-c", program], environment | late) as command:
        assert command.status() == 0, command.output
    assert column(parse_steps(command.output), "reward/late/mean") == [7]
    first, second = json.loads(command.output.partition("seen ")[2].splitlines()[0])
    assert first[:2] == second[:2] == ["7", None]
    assert first[2] != second[2]
    assert (tmp_path / "run/global_step_1/state.json").exists()
