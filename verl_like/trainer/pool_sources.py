"""Where a run gets its ranks: it starts its own, borrows the caller's, or takes over those of the run before it."""

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from verl_like.config import Config
from verl_like.controller import ResourcePool, connect
from verl_like.controller.cluster import address_of, connection_id
from verl_like.cores import usable_cores
from verl_like.errors import InputError, WorkerError

CORES_FOR_A_HEAD_START = 4
SLOW_IMPORTS = ("verl_like.workers.actor", "verl_like.workers.rollout")


class PoolSource(Protocol):
    can_restart: bool  # whether asking again after a fault gives new ranks

    def cluster(self, config: Config) -> AbstractContextManager[object]:
        """Around the whole run."""

    def pool(self, config: Config) -> AbstractContextManager[ResourcePool]:
        """Around one attempt at it."""

    def forbid_reuse(self) -> None:
        """The attempt leaves something in the ranks' processes that would disturb a later run."""


class OwnPool:
    """The cluster and the ranks end with the run."""

    can_restart = True

    def cluster(self, config: Config) -> AbstractContextManager[object]:
        return connect(config.ray_kwargs.ray_init, config.trainer.nnodes)

    def pool(self, config: Config) -> AbstractContextManager[ResourcePool]:
        return ResourcePool.of(config)

    def forbid_reuse(self) -> None:
        """There is no later run."""


class EarlyPool(OwnPool):
    """A command's own ranks. They import their libraries while the driver imports its own and checks the inputs."""

    def __init__(self) -> None:
        self._cluster = contextlib.ExitStack()
        self._unused: ResourcePool | None = None

    def start(self, config: Config) -> None:
        """Only on a cluster of its own: on a shared one, a run with bad inputs should take no devices."""
        is_embedded = address_of(config.ray_kwargs.ray_init) == "local"
        if config.trainer.dry_run or not is_embedded or usable_cores() < CORES_FOR_A_HEAD_START:
            return
        with contextlib.suppress(InputError):  # it comes again in its turn, if the run needs ranks
            self._cluster.enter_context(super().cluster(config))
            self._unused = ResourcePool.of(config)
            self._unused.preload(SLOW_IMPORTS)

    def pool(self, config: Config) -> AbstractContextManager[ResourcePool]:
        early = self._unused
        self._unused = None
        return early or super().pool(config)

    def close(self) -> None:
        self._cluster.close()


class BorrowedPool:
    can_restart = False

    def __init__(self, pool: ResourcePool) -> None:
        self._pool = pool

    def cluster(self, config: Config) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def pool(self, config: Config) -> AbstractContextManager[ResourcePool]:
        return self._pool.borrowed()

    def forbid_reuse(self) -> None:
        """That is for the pool's owner to decide."""


class KeptPool:
    """The cluster and the ranks stay until `close`. They are replaced when a run needs others, or has failed."""

    can_restart = True

    def __init__(self) -> None:
        self._connection = contextlib.ExitStack()
        self._connection_id: str | None = None
        self._ray_init: dict[str, Any] = {}
        self._nodes = 0
        self._environment: dict[str, str] = {}  # at the end of the last run
        self._pool: ResourcePool | None = None
        self._pool_arguments: dict[str, Any] = {}
        self._reusable = True

    @contextlib.contextmanager
    def cluster(self, config: Config) -> Iterator[None]:
        if not self._cluster_fits(config):
            self.close()
            self._connection.enter_context(connect(config.ray_kwargs.ray_init, config.trainer.nnodes))
            self._connection_id = connection_id()
            self._ray_init = config.ray_kwargs.ray_init
            self._nodes = config.trainer.nnodes
        try:
            yield
        finally:
            self._environment = dict(os.environ)

    @contextlib.contextmanager
    def pool(self, config: Config) -> Iterator[ResourcePool]:
        arguments = ResourcePool.arguments_of(config)
        if arguments != self._pool_arguments:
            self._end_pool()
        self._clear_pool()  # a rank may have died while it was idle
        if self._pool is None:
            self._pool = ResourcePool.of(config)
            self._pool_arguments = arguments
        self._reusable = True
        try:
            yield self._pool
        except BaseException:
            self._end_pool()  # its ranks may be in the middle of a call
            raise
        if self._reusable:
            self._clear_pool()
        else:
            self._end_pool()

    def forbid_reuse(self) -> None:
        self._reusable = False

    def close(self) -> None:
        self._end_pool()
        self._connection.close()
        self._connection_id = None

    def _cluster_fits(self, config: Config) -> bool:
        if not self._still_connected():
            return False
        if config.ray_kwargs.ray_init != self._ray_init or config.trainer.nnodes != self._nodes:
            return False
        # An embedded cluster hands on the variables that it was started with, such as CUDA_VISIBLE_DEVICES.
        return dict(os.environ) == self._environment

    def _still_connected(self) -> bool:
        """Between two runs, the caller's own code may have shut Ray down."""
        return self._connection_id is not None and self._connection_id == connection_id()

    def _clear_pool(self) -> None:
        """Free the ranks of their roles. A pool that does not answer is ended."""
        if self._pool is None:
            return
        try:
            with self._pool.borrowed():
                pass
        except WorkerError:
            self._end_pool()

    def _end_pool(self) -> None:
        pool = self._pool
        self._pool = None
        if pool is not None and self._still_connected():
            pool.__exit__()
