"""Which of its node's GPUs and network interfaces a rank must use."""

import os

import psutil
import ray


def assigned_gpu() -> int:
    """The CUDA index of the GPU that Ray gave to this actor.

    It is 0, unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES makes Ray show each actor all of the node's GPUs.
    """
    import torch

    (assigned,) = ray.get_gpu_ids()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    index = visible.split(",").index(str(assigned)) if visible else int(assigned)
    return index % torch.cuda.device_count()  # Ray may have been told of more GPUs than there are, to share them


def interface_with(address: str) -> str | None:
    """None if no interface has this address, as behind NAT."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None
