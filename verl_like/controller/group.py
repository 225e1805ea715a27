"""One role on every rank of a pool, called as if it were one object."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from verl_like.controller.pool import ResourcePool
from verl_like.dispatch import Dispatch


class WorkerGroup:
    """Builds `worker_class(rank, *arguments, **keywords)` on each rank, and offers its `worker_method`s."""

    def __init__(self, pool: ResourcePool, role: str, worker_class: type, *arguments: Any, **keywords: Any) -> None:
        self._pool, self._role, self._class = pool, role, worker_class
        pool.join()
        calls = [host.create.remote(role, worker_class, arguments, keywords) for host in pool.hosts]
        self._share_size: int = pool.gather(calls, f"building the {role}", starts=True)[0]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = None if name.startswith("_") else getattr(self._class, name, None)
        if not hasattr(method, "dispatch"):
            raise AttributeError(f"{name} is not a worker_method")
        return partial(self._call, name, method.dispatch, inspect.isgeneratorfunction(method))  # type: ignore[union-attr]

    def _call(self, name: str, dispatch: Dispatch, streams: bool, *arguments: Any, **keywords: Any) -> Any:
        pool, size = self._pool, self._share_size if dispatch.split else 1
        per_share = [arguments] * pool.size
        gather: Callable[[list[Any]], Any] = list
        if dispatch.split:
            parts, gather = dispatch.split(arguments[0], pool.size // size)
            per_share = [(part, *arguments[1:]) for part in parts]
        entry = "stream" if streams else "call_aside" if dispatch.aside else "call"
        calls = [
            getattr(host, entry).remote(self._role, name, rank % size == 0, per_share[rank // size], keywords)
            for rank, host in enumerate(pool.hosts)
        ]
        what = f"{self._role}.{name}"
        if streams:
            return (item for _, item in pool.stream(calls, what))
        return gather(pool.gather(calls, what)[::size])
