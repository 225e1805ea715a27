"""Every rank writes down its collectives, and after each test the ranks' lists are compared.

gloo forgives some mismatches that hang NCCL or make it add up the wrong buffers, so a passing run proves too little.
"""

import itertools
import json
import os
import threading
from collections import defaultdict, deque
from functools import cache, wraps
from pathlib import Path

FOLDER_VARIABLE = "COLLECTIVES_FOLDER"
# ProcessGroup's methods, and the place of the argument that has the same size on every rank.
METHODS = {
    "allreduce": 0,
    "broadcast": 0,
    "reduce": 0,
    "allgather": 1,
    "_allgather_base": 1,
    "_reduce_scatter_base": 1,
    "reduce_scatter": 0,
    "alltoall_base": 1,
    "gather": 1,
    "scatter": 0,
    "barrier": None,
}


def start_recording():
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as functional

    for name, place in METHODS.items():
        setattr(dist.ProcessGroup, name, _recorded(name, place, getattr(dist.ProcessGroup, name)))
    gather = functional.all_gather_tensor

    @wraps(gather)
    def recorded_gather(tensor, gather_dim, group):
        """DTensor's way, which passes ProcessGroup's Python methods by."""
        mesh, axis = group
        _write("all_gather_tensor", mesh.get_group(axis), tensor)
        return gather(tensor, gather_dim, group)

    functional.all_gather_tensor = recorded_gather


def _recorded(name, place, method):
    def call(group, *arguments, **keywords):
        is_uneven = name == "alltoall_base" and arguments[2]  # the ranks send different numbers of rows
        if is_uneven:
            _write(name, group, arguments[place].new_empty(arguments[place].shape[1:]))
        else:
            _write(name, group, [] if place is None else arguments[place])
        return method(group, *arguments, **keywords)

    return call


def _write(kind, group, tensors):
    import torch.distributed as dist

    if group.size() == 1:
        return
    tensors = tensors if isinstance(tensors, list) else [tensors]
    in_background = threading.current_thread().name.startswith("AsyncCheckpointExecutor")
    entry = {
        "kind": kind,
        "group": group.group_name,
        "ranks": dist.get_process_group_ranks(group),
        "size": [f"{tensor.numel()} x {tensor.dtype}" for tensor in tensors],
        # A background save has a group of its own, and no order against the rest.
        "queue": group.group_name if in_background else "main",
    }
    _own_file().write(json.dumps(entry) + "\n")


@cache
def _own_file():
    world = Path(os.environ[FOLDER_VARIABLE], os.environ["MASTER_PORT"])
    world.mkdir(exist_ok=True)
    return (world / os.environ["RANK"]).open("a", buffering=1)


class Records:
    """Reads what the ranks have written. A rank may be ahead of another, because of a kill or a background save."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._read_up_to = defaultdict(int)
        self._unmatched = defaultdict(lambda: defaultdict(deque))  # by pair of ranks and queue, then by rank
        self.compared = 0

    def mismatches(self):
        """Among what is new: the first difference of each pair of ranks, over all groups that hold both."""
        for path in self._folder.glob("*/*"):
            self._read(path)
        found = []
        for (_, low, high, _), queues in self._unmatched.items():
            while queues[low] and queues[high]:
                first, second = queues[low].popleft(), queues[high].popleft()
                self.compared += 1
                if first != second:
                    found.append(f"rank {low} issued {first} where rank {high} issued {second}")
                    queues.clear()
        return found

    def _read(self, path):
        world, rank = path.parent.name, int(path.name)
        with path.open("rb") as file:
            file.seek(self._read_up_to[path])
            lines = list(itertools.takewhile(lambda line: line.endswith(b"\n"), file))
        self._read_up_to[path] += sum(map(len, lines))
        for entry in map(json.loads, lines):
            for other in set(entry["ranks"]) - {rank}:
                self._unmatched[world, min(rank, other), max(rank, other), entry["queue"]][rank].append(entry)
