"""The only file that touches Ray's private names. tests/test_ray_private.py fails when one of them is gone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import node, ray_constants, utils, worker


def noted_address() -> str | None:
    """Of the cluster that `ray start` last made on this machine. The note outlives a crash."""
    return utils.read_ray_address()


def is_embedded() -> bool:
    """Whether this process started the cluster that it is connected to."""
    return worker.global_worker.node.head


def raylet_pid() -> int:
    """Of the embedded cluster."""
    (raylet,) = worker.global_worker.node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
    return raylet.process.pid


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray reads its switch for this from the environment when it is imported, which has happened already."""
    with _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def without_api_server() -> Iterator[None]:
    """That process asks the cloud metadata addresses who hosts it, even with usage statistics off."""
    with _replaced(node.Node, "start_api_server", lambda *arguments, **keywords: None):
        yield


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
