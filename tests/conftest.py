"""One embedded Ray, and one pool for each rank count, serve all tests."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from support.collectives import Records
from support.tiers import pytest_collection_modifyitems, pytest_configure  # noqa: F401

TESTS = Path(__file__).parent
IMPORT_PATH = [TESTS.parent, TESTS, TESTS / "support/site", os.environ.get("PYTHONPATH")]
COLLECTIVES = tempfile.TemporaryDirectory(prefix="collectives_")
MOST_RANKS = 4
# Ranks then meet over NCCL's sockets on the loopback. That shows correctness, and nothing of speed.
SHARED_GPUS = {
    "RANKS_SHARE_A_GPU": "1",  # for support/site/sitecustomize.py
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
}
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TRANSFORMERS_VERBOSITY="error",
    WANDB_MODE="offline",
    OMP_NUM_THREADS="1",  # the models are tiny, and idle threads would spin on the ranks' cores
    RAY_ADDRESS="local",  # never a cluster that happens to run on this machine
    PYTHONPATH=os.pathsep.join(str(path) for path in IMPORT_PATH if path),
    COLLECTIVES_FOLDER=COLLECTIVES.name,
)


@pytest.fixture(scope="session")
def collectives():
    return Records(COLLECTIVES.name)


@pytest.fixture(autouse=True)
def collectives_in_one_order(collectives):
    """In every test, on shared pools and in commands alike."""
    yield
    assert collectives.mismatches() == []


@pytest.fixture(scope="session")
def cluster():
    import torch

    from verl_like.controller import connect

    resources = {"num_cpus": 4}
    if 0 < torch.cuda.device_count() < MOST_RANKS:
        os.environ.update(SHARED_GPUS)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would refuse to count more GPUs than it names
        resources["num_gpus"] = MOST_RANKS
    with connect(resources):
        yield


@pytest.fixture(scope="session")
def shared_pools(cluster):
    from verl_like.controller import ResourcePool

    pools = {}
    with contextlib.ExitStack() as stack:

        def get(ranks, vllm=0):
            """vLLM keeps its process groups for good. `vllm` tells them apart: a tensor-parallel size, or experts."""
            if (ranks, vllm) not in pools:
                made = ResourcePool("cpu", 1, ranks, {"OMP_NUM_THREADS": "1"}, stall_timeout=180)
                pools[ranks, vllm] = stack.enter_context(made)
            return pools[ranks, vllm]

        yield get


@pytest.fixture
def pool(request, shared_pools):
    """`pool(ranks, vllm=0)`. The roles that a test makes are removed after it."""
    with contextlib.ExitStack() as stack:

        def get(ranks, vllm=0):
            if vllm:
                request.getfixturevalue("needs_vllm")
            return stack.enter_context(shared_pools(ranks, vllm).borrowed())

        yield get


@pytest.fixture
def messages(caplog):
    """What the package logs."""
    caplog.set_level("INFO", "verl_like")
    return caplog


@pytest.fixture
def needs_vllm():
    from verl_like.parallel.hardware import has_vllm

    if not has_vllm("cpu"):
        (pytest.fail if os.environ.get("REQUIRE_VLLM") else pytest.skip)("vLLM's CPU build is not installed")


@pytest.fixture
def gpu(cluster):
    """A new process for each test: vLLM lets only one engine of a process sleep."""
    from verl_like.controller import ResourcePool

    with ResourcePool("cuda", 1, 1) as ranks:
        yield ranks
