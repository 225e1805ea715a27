"""One process per device, in which any number of roles live side by side."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import ray
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from verl_like.config import Config
from verl_like.config.checks import declared_environment
from verl_like.controller import placement, ray_private
from verl_like.controller.host import Host
from verl_like.controller.watchdog import Watchdog
from verl_like.errors import Abandoned
from verl_like.parallel.rank import usable_cores

WORKER_ENVIRONMENT = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "TOKENIZERS_PARALLELISM": "false",
    "TQDM_DISABLE": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
START_SECONDS = 300.0  # starting takes long on a slow disk, and shows no progress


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
        self.nodes, self.size = nodes, nodes * self.ranks_per_node
        self.stall_timeout = stall_timeout
        self.stage = "start-up"  # for messages
        self.stopping: Callable[[], bool] = lambda: False  # once true, calls that can be dropped raise `Abandoned`
        may_grow = not ray_private.is_embedded()
        self._group = placement.reserve(self.device, nodes, self.ranks_per_node, resource_timeout, may_grow)
        defaults = {name: os.environ.get(name, value) for name, value in WORKER_ENVIRONMENT.items()}
        if self.device == "cpu":  # Ray would give each rank one thread
            defaults["OMP_NUM_THREADS"] = str(max(1, usable_cores() // self.ranks_per_node))
        self.hosts = [self._host(rank, defaults | dict(environment or {})) for rank in range(self.size)]
        self._watchdog = Watchdog(self.hosts, lambda: self.stopping())
        self._joined = False

    @classmethod
    def of(cls, config: Config) -> Self:
        trainer = config.trainer
        layout = trainer.device, trainer.nnodes, trainer.n_gpus_per_node
        return cls(*layout, declared_environment(config), trainer.resource_timeout, trainer.stall_timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for host in self.hosts:
            ray.kill(host)
        remove_placement_group(self._group)

    def join(self) -> None:
        """Wait until the ranks have started and found each other. The driver is free to work until it calls this."""
        if not self._joined:
            address = self.gather([self.hosts[0].open_store.remote(self.size)], "starting", starts=True)[0]
            layout = self.size, self.ranks_per_node, self.device, *address
            self.gather(
                [host.join.remote(rank, *layout) for rank, host in enumerate(self.hosts)], "starting", starts=True
            )
            self._joined = True

    @contextmanager
    def borrowed(self) -> Iterator[Self]:
        """The roles that are made within this block go at its end, and the ranks stay."""
        self.join()
        try:
            yield self
        finally:
            self.stopping = lambda: False
            self.gather([host.remove_roles.remote() for host in self.hosts], "removing the roles")

    def check_stop(self) -> None:
        if self.stopping():
            raise Abandoned

    def stream(self, calls: Sequence[Any], what: str, starts: bool = False) -> Iterator[tuple[int, Any]]:
        patience = max(self.stall_timeout, START_SECONDS * starts)
        return self._watchdog.results(calls, f"{what} ({self.stage})", patience)

    def gather(self, calls: Sequence[Any], what: str, starts: bool = False) -> list[Any]:
        results = dict(self.stream(calls, what, starts))
        return [results[rank] for rank in range(len(calls))]

    def _host(self, rank: int, environment: dict[str, str]) -> Any:
        on_gpu = self.device == "cuda"
        return Host.options(  # type: ignore[attr-defined]
            num_gpus=int(on_gpu),
            num_cpus=0 if on_gpu else placement.CPU_PER_RANK,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank // self.ranks_per_node),
            runtime_env={"env_vars": environment},
        ).remote()
