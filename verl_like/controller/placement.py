"""Reserving devices: one bundle per node, so that adjacent ranks share a machine."""

import time
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from verl_like.errors import InputError

CPU_PER_RANK = 0.01  # a token amount: ranks on a CPU share its cores, however many they are


def resolve(device: str | None, ranks_per_node: int | None) -> tuple[str, int]:
    """Fill what is unset from what the cluster has."""
    gpus = int(max((node.get("GPU", 0) for node in _nodes()), default=0))
    device = device or ("cuda" if gpus else "cpu")
    return device, ranks_per_node or (max(gpus, 1) if device == "cuda" else 1)


def reserve(device: str, nodes: int, ranks_per_node: int, seconds: float, may_grow: bool) -> Any:
    """A placement group. A cluster that `may_grow` gets `seconds` to have the devices."""
    resource = "GPU" if device == "cuda" else "CPU"
    amount = ranks_per_node if device == "cuda" else CPU_PER_RANK * ranks_per_node
    group = placement_group([{resource: amount}] * nodes, "STRICT_SPREAD")
    deadline = time.monotonic() + seconds
    while not group.wait(1):
        fitting_nodes = sum(node.get(resource, 0) >= amount for node in _nodes())
        is_hopeless = fitting_nodes < nodes and not may_grow
        if is_hopeless or time.monotonic() > deadline:
            remove_placement_group(group)
            message = _shortage(device, nodes, ranks_per_node)
            if may_grow:
                message += f" Waited {seconds:g} s (trainer.resource_timeout)."
            raise InputError(message)
    return group


def _shortage(device: str, nodes: int, ranks_per_node: int) -> str:
    asked = f"trainer.nnodes={nodes} and trainer.n_gpus_per_node={ranks_per_node} ask for"
    if device != "cuda":
        return f"{asked} {nodes} nodes, and the cluster has {len(_nodes())}."
    total = int(ray.cluster_resources().get("GPU", 0))
    free = int(ray.available_resources().get("GPU", 0))
    return (
        f"{asked} {nodes * ranks_per_node} GPUs, and the cluster has {total} on {len(_nodes())} node(s), {free} free."
    )


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
