"""One process per device, in which any number of roles live side by side."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import ray
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from verl_like.config import Config
from verl_like.config.checks import declared_environment
from verl_like.controller import placement, ray_private
from verl_like.controller.host import Host
from verl_like.controller.watchdog import Call
from verl_like.cores import usable_cores
from verl_like.errors import Abandoned

WORKER_ENVIRONMENT = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "TOKENIZERS_PARALLELISM": "false",
    "TQDM_DISABLE": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
# By default an idle OpenMP thread spins for milliseconds. Beside any busy process, it then holds the core that the
# thread it waits for needs.
CPU_ENVIRONMENT = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0"}
START_SECONDS = 300.0  # starting takes long on a slow disk, and shows no progress
POLL_SECONDS = 0.1


class ResourcePool:
    """Needs a connection to Ray. `environment` reaches every rank, also on a cluster that was started earlier."""

    def __init__(
        self,
        device: str | None = None,
        nodes: int = 1,
        ranks_per_node: int | None = None,
        environment: Mapping[str, str] | None = None,
        resource_timeout: float = 60.0,
        stall_timeout: float = 600.0,
    ) -> None:
        self.device, self.ranks_per_node = placement.resolve(device, ranks_per_node)
        self.nodes = nodes
        self.size = nodes * self.ranks_per_node
        self.stall_timeout = stall_timeout
        self.stage = "start-up"  # for messages
        self.stopping: Callable[[], bool] = lambda: False  # once true, calls that can be dropped raise `Abandoned`
        self.while_waiting: Callable[[], None] = lambda: None  # the driver's own work during a call
        self.cleanups = ExitStack()  # they run before the roles go
        self._environment = dict(environment or {})
        self._resource_timeout = resource_timeout
        self._store_address: tuple[str, int] | None = None  # once the ranks have joined
        self._told_to_stop = False
        may_grow = not ray_private.is_embedded()
        self._group = placement.reserve(self.device, nodes, self.ranks_per_node, resource_timeout, may_grow)
        self._start_ranks()

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(**cls.arguments_of(config))

    @staticmethod
    def arguments_of(config: Config) -> dict[str, Any]:
        """Runs for which these are equal can use one pool."""
        trainer = config.trainer
        return {
            "device": trainer.device,
            "nodes": trainer.nnodes,
            "ranks_per_node": trainer.n_gpus_per_node,
            "environment": declared_environment(config),
            "resource_timeout": trainer.resource_timeout,
            "stall_timeout": trainer.stall_timeout,
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.cleanups.close()
        finally:
            self.kill_ranks()
            remove_placement_group(self._group)

    def beside(self, nodes: int, ranks_per_node: int) -> "ResourcePool":
        """A further pool, on other devices of this kind."""
        return ResourcePool(
            self.device, nodes, ranks_per_node, self._environment, self._resource_timeout, self.stall_timeout
        )

    def kill_ranks(self) -> None:
        for host in self.hosts:
            ray.kill(host)

    def restart(self) -> None:
        """Replace every rank by a new process without roles, on the same devices."""
        self.kill_ranks()
        self._start_ranks()

    def preload(self, modules: Sequence[str]) -> None:
        """Let the ranks import these now. It does not wait."""
        for host in self.hosts:
            host.load.remote(modules)

    def join(self) -> tuple[str, int]:
        """Wait until the ranks have started and found each other. Returns the address of the store that they share.

        The driver is free to work until it calls this.
        """
        if self._store_address is None:
            (address,) = self.gather([self.hosts[0].open_store.remote(self.size)], "starting", starts=True)
            joins = [
                host.join.remote(rank, self.size, self.ranks_per_node, self.device, address)
                for rank, host in enumerate(self.hosts)
            ]
            self.gather(joins, "starting", starts=True)
            self._store_address = address
        assert self._store_address is not None
        return self._store_address

    @contextmanager
    def borrowed(self) -> Iterator[Self]:
        """The roles that are made within this block go at its end, and the ranks stay."""
        self.join()
        try:
            yield self
        finally:
            self.stopping = lambda: False
            self.while_waiting = lambda: None
            self.cleanups.close()
            self.gather([host.remove_roles.remote() for host in self.hosts], "removing the roles")

    def check_stop(self) -> None:
        if self.stopping():
            raise Abandoned

    def watch(self, references: Sequence[Any], what: str, starts: bool = False) -> Call:
        """`references` are Ray's, one for each rank."""
        stall_seconds = max(self.stall_timeout, START_SECONDS) if starts else self.stall_timeout
        return Call(self.hosts, references, f"{what} ({self.stage})", stall_seconds)

    def results_of(self, call: Call) -> list[Any]:
        """Wait for every rank's result."""
        by_rank: dict[int, Any] = {}
        while True:
            self._pass_on_stop()
            by_rank.update(call.poll(POLL_SECONDS))
            if call.done:
                return [by_rank[rank] for rank in sorted(by_rank)]
            self.while_waiting()

    def gather(self, references: Sequence[Any], what: str, starts: bool = False) -> list[Any]:
        return self.results_of(self.watch(references, what, starts))

    def _pass_on_stop(self) -> None:
        stopping = self.stopping()
        if stopping != self._told_to_stop:
            self._told_to_stop = stopping
            for host in self.hosts:
                host.ask_to_stop.remote(stopping)

    def _start_ranks(self) -> None:
        self.hosts = [self._new_host(rank) for rank in range(self.size)]
        self._store_address = None

    def _new_host(self, rank: int) -> Any:
        on_gpu = self.device == "cuda"
        defaults = WORKER_ENVIRONMENT if on_gpu else WORKER_ENVIRONMENT | CPU_ENVIRONMENT
        environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
        if not on_gpu:  # Ray would give each rank one thread
            environment["OMP_NUM_THREADS"] = str(max(1, usable_cores() // self.ranks_per_node))
        return Host.options(  # type: ignore[attr-defined]
            num_gpus=1 if on_gpu else 0,
            num_cpus=0 if on_gpu else placement.CPU_PER_RANK,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank // self.ranks_per_node),
            runtime_env={"env_vars": environment | self._environment},
        ).remote()
