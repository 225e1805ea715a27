"""One role on every rank of a pool, called as if it were one object."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from verl_like.controller.pool import ResourcePool
from verl_like.controller.watchdog import Call

if TYPE_CHECKING:
    from verl_like.dispatch import Dispatch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class WorkerGroup:
    """Builds `worker_class(rank, *arguments)` on each rank. The groups in `roles` offer each role's methods by name."""

    def __init__(self, pool: ResourcePool, role: str, worker_class: type, *arguments: Any) -> None:
        self._pool = pool
        self._role = role
        pool.join()
        references = [host.create.remote(role, worker_class, arguments) for host in pool.hosts]
        self._share_size: int = pool.gather(references, f"building the {role}", starts=True)[0]

    def call_split(
        self,
        method: Callable[Concatenate[Any, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Give each share its part of the first argument, and join the shares' results."""
        split = _dispatch_of(method).split
        assert split is not None
        whole, *others = arguments
        parts, join = split(whole, self._pool.size // self._share_size)
        references = []
        for rank, host in enumerate(self._pool.hosts):
            share, place = divmod(rank, self._share_size)
            own_arguments = (parts[share], *others)
            references.append(host.call.remote(self._role, method.__name__, own_arguments, keywords, place == 0))
        results = self._pool.gather(references, self._describe(method))
        return join(results[:: self._share_size])

    def call_all(
        self,
        method: Callable[Concatenate[Any, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Result]:
        """Give every rank the same arguments. Returns each rank's result."""
        return self._pool.results_of(self.start(method, *arguments, **keywords))

    def start(
        self,
        method: Callable[Concatenate[Any, Arguments], Any],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Call:
        """Like `call_all`, without waiting. A generator's items can be polled as they are made."""
        references = [self._send(rank, method, arguments, keywords) for rank in range(self._pool.size)]
        return self._pool.watch(references, self._describe(method))

    def _send(self, rank: int, method: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        host = self._pool.hosts[rank]
        if inspect.isgeneratorfunction(method):
            entry = host.stream
        elif _dispatch_of(method).aside:
            entry = host.call_aside
        else:
            entry = host.call
        return entry.remote(self._role, method.__name__, arguments, keywords)

    def _describe(self, method: Callable[..., Any]) -> str:
        return f"{self._role}.{method.__name__}"


def _dispatch_of(method: Any) -> "Dispatch":
    return method.dispatch
