"""What a rank takes from its node: the GPU, the network interface, the memory limit, and its groups' timeout."""

import json
import sys

import pytest
import torch
import torch.distributed as dist

from support.runs import Command
from support.workers import inside
from verl_like.controller import node
from verl_like.parallel import cgroups, hardware
from verl_like.parallel.rank import PATIENCE

GIB = 2**30
# The real Ray hands out two GPUs. There are none, so CUDA and NCCL are stood in for.
TWO_GPUS = """
import json, os, torch
from support.workers import inside
from verl_like.controller import ResourcePool, connect

def pretend(host):
    import threading
    current = threading.local()
    torch.cuda.device_count = lambda: 2
    torch.cuda.set_device = lambda device: setattr(current, "index", device.index)
    torch.cuda.current_device = lambda: getattr(current, "index", 0)
    torch.distributed.init_process_group = lambda *arguments, **keywords: None

def seen(rank):
    return rank.device.index, torch.cuda.current_device(), int(os.environ["LOCAL_RANK"])

with connect({"num_gpus": 2}), ResourcePool("cuda", 1, 2) as pool:
    pool.gather([host.__ray_call__.remote(pretend) for host in pool.hosts], "pretending", starts=True)
    in_order = inside(pool, seen)
    aside = pool.gather([host.call_aside.remote("inside", "run", (seen,), {}) for host in pool.hosts], "aside")
    print("seen", json.dumps([in_order, aside]))
"""


@pytest.mark.parametrize(
    ("assigned", "visible", "cards", "index"),
    [
        pytest.param(5, "5", 1, 0, id="Ray hides the others"),
        pytest.param(5, None, 8, 5, id="all are visible"),
        pytest.param("6", "4,6,7", 3, 1, id="Slurm gave some"),
        pytest.param("GPU-b", "GPU-a,GPU-b", 2, 1, id="named by UUID"),
        pytest.param(3, None, 1, 0, id="ranks share one card"),
    ],
)
def test_a_rank_takes_the_gpu_that_ray_assigned(monkeypatch, assigned, visible, cards, index):
    monkeypatch.setattr(node.ray, "get_gpu_ids", lambda: [assigned])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert node.assigned_gpu() == index


@pytest.mark.slow
def test_ranks_that_see_all_gpus_take_one_each_in_every_thread(tmp_path):
    environment = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "4,6"}
    with Command(tmp_path, [sys.executable, "-c", TWO_GPUS], environment) as command:
        assert command.status() == 0, command.output
    in_order, aside = json.loads(command.output.partition("seen ")[2].splitlines()[0])
    assert sorted(in_order) == [[0, 0, 0], [1, 1, 1]]
    assert aside == in_order


def test_an_interface_is_found_by_its_address():
    assert node.interface_with("127.0.0.1") in ("lo", "lo0")
    assert node.interface_with("192.0.2.1") is None


@pytest.mark.parametrize(
    ("memberships", "limits"),
    [
        pytest.param(
            "0::/slurm/job/step/task",
            {"slurm/memory.max": 3 * GIB, "slurm/job/memory.max": GIB, "slurm/job/step/task/memory.max": "max"},
            id="Slurm, v2",
        ),
        pytest.param(
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/other/memory.limit_in_bytes": 1,
                "memory/slurm/job/memory.limit_in_bytes": GIB,
            },
            id="Slurm, v1",
        ),
        pytest.param("0::/", {"memory.max": GIB}, id="container, v2"),
        pytest.param("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": GIB}, id="container, v1"),
    ],
)
def test_host_memory_is_the_tightest_limit_above_this_process(tmp_path, monkeypatch, memberships, limits):
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(f"{memberships}\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    assert hardware.host_bytes() == GIB


def test_the_groups_of_hybrid_shards_wait_as_long_as_all_others(pool):
    def groups(rank):
        described = []
        for group in rank.mesh(1).get_all_groups():
            timeout = group._get_backend(rank.device).options._timeout
            described.append((dist.get_process_group_ranks(group), timeout))
        return described

    for index, (copies, shards) in enumerate(inside(pool(2), groups)):
        assert copies == ([0, 1], PATIENCE)
        assert shards == ([index], PATIENCE)
