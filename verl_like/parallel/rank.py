"""What the roles in one worker process share: the device, the process groups and signs of life."""

import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from verl_like.errors import Abandoned
from verl_like.parallel.peaks import MemoryPeaks

# The controller's watchdog ends a stalled run, and names the ranks; the collectives themselves just wait.
PATIENCE = timedelta(days=1)


class Rank:
    def __init__(self, index: int, world_size: int, device: str, store: dist.Store) -> None:
        """`device` is `cpu`, `cuda:INDEX`, or `cuda` for the current GPU."""
        self.index = index
        self.world_size = world_size
        self.device = torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device(device)
        self.roles: dict[str, Any] = {}
        self.progress = 0
        self.memory_peaks = MemoryPeaks()
        self.asked_to_stop = False
        self._groups: dict[Any, Any] = {}
        self.select_device()
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=index, world_size=world_size, timeout=PATIENCE)

    def select_device(self) -> None:
        """Make this rank's GPU the current one of the calling thread. Every new thread starts on GPU 0."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def private_group(self, purpose: str) -> dist.ProcessGroup:
        """All ranks, on the host, for background work whose collectives must not interleave with any others."""
        if purpose not in self._groups:
            self._groups[purpose] = dist.new_group(backend="gloo", timeout=PATIENCE)
        return self._groups[purpose]

    def mesh(self, shard_size: int) -> DeviceMesh:
        """Adjacent ranks share one copy of a model. Like every new group, all ranks must ask for it together."""
        if ("mesh", shard_size) not in self._groups:
            self._groups["mesh", shard_size] = self._new_mesh(shard_size)
        return self._groups["mesh", shard_size]

    def _new_mesh(self, shard_size: int) -> DeviceMesh:
        if shard_size == self.world_size:
            return init_device_mesh(self.device.type, (shard_size,), mesh_dim_names=("shard",))
        return self._mesh_of(torch.arange(self.world_size).view(-1, shard_size), ("copy", "shard"))

    def expert_mesh(self, shard_size: int, expert_parallel: int) -> DeviceMesh:
        """Along `expert`, adjacent ranks hold different experts. The other axes are FSDP's, as in `mesh`."""
        key = ("expert mesh", shard_size, expert_parallel)
        if key not in self._groups:
            ranks = torch.arange(self.world_size).view(-1, shard_size // expert_parallel, expert_parallel)
            if shard_size == self.world_size:
                self._groups[key] = self._mesh_of(ranks[0], ("shard", "expert"))
            else:
                self._groups[key] = self._mesh_of(ranks, ("copy", "shard", "expert"))
        return self._groups[key]

    def _mesh_of(self, ranks: torch.Tensor, names: tuple[str, ...]) -> DeviceMesh:
        """`init_device_mesh` would give the groups torch's timeout, which is ten minutes with NCCL."""
        groups = []
        for axis, size in enumerate(ranks.shape):
            members = ranks.movedim(axis, -1).reshape(-1, size).tolist()
            groups.append(dist.new_subgroups_by_enumeration(members, timeout=PATIENCE)[0])
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=names)

    def neighbours(self, size: int) -> dist.ProcessGroup | None:
        """This rank's group when adjacent ranks form groups of `size`; None when it is alone."""
        if size > 1 and size not in self._groups:
            self._groups[size] = dist.new_subgroups(size, timeout=PATIENCE)[0]
        return self._groups.get(size)

    def largest(self, value: int) -> int:
        """The maximum over all ranks. It goes through the host, so the device is not waited for."""
        if self.world_size == 1:
            return value
        values = torch.tensor([value])
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values)

    def from_first(self, value: Any, among: int) -> Any:
        """The value that the first of `among` adjacent ranks has."""
        box = [value]
        if among > 1:
            dist.broadcast_object_list(box, group=self.neighbours(among), group_src=0, device=torch.device("cpu"))
        return box[0]

    def tick(self) -> None:
        """Tell the watchdog that work goes on."""
        self.progress += 1

    def tick_or_stop(self) -> None:
        """Also drop the work if the run is stopping. All ranks decide together."""
        self.tick()
        if self.largest(int(self.asked_to_stop)):
            raise Abandoned

    def make_room(self, *for_roles: Any) -> None:
        """Let every other role move what its plan says off the device."""
        for role in self.roles.values():
            if role not in for_roles:
                role.offload()


def open_store(address: str, world_size: int) -> tuple[dist.Store, int]:
    """The rendezvous store and its port. Left to itself, torch would listen on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    store = dist.TCPStore(address, port, world_size, True, wait_for_workers=False, master_listen_fd=listener.detach())
    return store, port
