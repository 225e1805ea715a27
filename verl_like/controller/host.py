"""The Ray actor that holds one rank and all the roles on it.

Only its methods import torch, so that the driver can start the ranks before it has spent seconds on that itself.
"""

import gc
import importlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import ray

from verl_like.controller.node import assigned_gpu, interface_with
from verl_like.cores import usable_cores
from verl_like.garbage import uncollected_imports
from verl_like.signals import leave_stopping_to_driver

if TYPE_CHECKING:
    from torch.distributed import Store

    from verl_like.parallel.rank import Rank

ASIDE = "aside"
MOST_THREADS = {"cuda": 4, "cpu": 64}


@ray.remote(concurrency_groups={ASIDE: 8})
class Host:
    """Calls run in order on one thread. Those marked as aside are answered even while that thread is stuck."""

    def __init__(self) -> None:
        leave_stopping_to_driver()
        logging.basicConfig(format="%(message)s")
        self._rank: Rank | None = None
        self._store: Store | None = None
        self._thread = threading.get_ident()

    def load(self, modules: Sequence[str]) -> None:
        with uncollected_imports():
            for module in modules:
                importlib.import_module(module)

    def open_store(self, world_size: int) -> tuple[str, int]:
        from verl_like.parallel.rank import open_store

        address = ray.util.get_node_ip_address()
        self._store, port = open_store(address, world_size)
        return address, port

    def join(
        self, index: int, world_size: int, ranks_per_node: int, device: str, store_address: tuple[str, int]
    ) -> None:
        import torch
        import torch.distributed as dist

        from verl_like.parallel.rank import Rank

        address, port = store_address
        self._thread = threading.get_ident()
        gpu = assigned_gpu() if device == "cuda" else 0
        # vLLM reads these. It takes LOCAL_RANK for the index of its GPU.
        os.environ.update(
            RANK=str(index),
            LOCAL_RANK=str(gpu),
            WORLD_SIZE=str(world_size),
            MASTER_ADDR=address,
            MASTER_PORT=str(port),
        )
        # Left to itself, gloo advertises the address of the host's name, which is 127.0.1.1 on Debian and Ubuntu.
        if interface := interface_with(ray.util.get_node_ip_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        own_cores = max(1, usable_cores() // ranks_per_node)
        torch.set_num_threads(min(own_cores, MOST_THREADS[device]))
        store = self._store or dist.TCPStore(address, port, world_size)
        self._rank = Rank(index, world_size, f"cuda:{gpu}" if device == "cuda" else device, store)

    def create(self, role: str, worker_class: type, arguments: tuple[Any, ...]) -> int:
        """Returns the size of the role's shares."""
        assert self._rank is not None
        worker = worker_class(self._rank, *arguments)
        self._rank.roles[role] = worker
        gc.freeze()  # a collection that walks the libraries and the model would stall the device
        return worker.share_size

    def remove_roles(self) -> None:
        import torch

        assert self._rank is not None
        while self._rank.roles:
            self._rank.roles.popitem()[1].close()
        gc.enable()  # an engine that failed may have left it off
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()

    def call(
        self, role: str, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any], answers: bool = True
    ) -> Any:
        """The ranks of a share have the same result, so only one `answers`."""
        result = self._method(role, method)(*arguments, **keywords)
        return result if answers else None

    def stream(self, role: str, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Iterator[Any]:
        yield from self._method(role, method)(*arguments, **keywords)

    @ray.method(concurrency_group=ASIDE)
    def call_aside(self, role: str, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        assert self._rank is not None
        self._rank.select_device()
        return self.call(role, method, arguments, keywords)

    @ray.method(concurrency_group=ASIDE)
    def progress(self) -> int:
        return self._rank.progress if self._rank else 0

    @ray.method(concurrency_group=ASIDE)
    def ask_to_stop(self, asked: bool) -> None:
        if self._rank:
            self._rank.asked_to_stop = asked

    @ray.method(concurrency_group=ASIDE)
    def stack(self) -> str:
        frames = traceback.extract_stack(sys._current_frames().get(self._thread))
        return "".join(traceback.format_list([frame for frame in frames if "/ray/" not in frame.filename][-12:]))

    def _method(self, role: str, method: str) -> Any:
        assert self._rank is not None
        self._rank.tick()
        return getattr(self._rank.roles[role], method)
