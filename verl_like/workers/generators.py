"""The two things that an engine generates for the driver: single responses, and episodes of several turns."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from verl_like.agents.episode import Task
from verl_like.agents.runner import EpisodeRunner
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Engine, Request
from verl_like.rollout.messages import Drawn

TOOL_WAIT_SECONDS = 0.05


class Generator(Protocol):
    """All ranks of an engine make the same calls. `version` is that of the engine's weights."""

    @property
    def busy(self) -> bool: ...

    def add(self, requests: Sequence[Any]) -> None: ...

    def abort(self, ids: Collection[int]) -> None: ...

    def waiting(self) -> list[int]:
        """The requests that have not started, in their order."""

    def step(self, version: int) -> list[Drawn]:
        """Work for a moment. Returns what ended."""

    def pause(self, version: int) -> list[Drawn]:
        """Leave the engine empty. Returns what the driver takes back."""


@dataclass
class Responses:
    """A paused response goes back to the driver, and may go on in any engine."""

    rank: Rank
    engine: Engine

    @property
    def busy(self) -> bool:
        return self.engine.busy

    def add(self, requests: Sequence[Request]) -> None:
        self.engine.add(requests)

    def abort(self, ids: Collection[int]) -> None:
        self.engine.abort(ids)

    def waiting(self) -> list[int]:
        return self.engine.waiting()

    def step(self, version: int) -> list[Drawn]:
        self.rank.tick()
        return [Drawn.by(version, completion) for completion in self.engine.step()]

    def pause(self, version: int) -> list[Drawn]:
        return [Drawn.by(version, completion) for completion in self.engine.pause()]


@dataclass(frozen=True)
class EngineOrders:
    """What an engine's first rank tells the others, which run no episodes."""

    abort: list[int]
    add: list[Request]
    busy: bool


class Episodes:
    """An episode stays with the engine that started it, where its tools keep their state.

    Only the first rank of each engine has a `runner`, so that each tool is called once.
    """

    def __init__(self, rank: Rank, engine: Engine, plan: EnginePlan, runner: EpisodeRunner | None) -> None:
        self._rank = rank
        self._engine = engine
        self._plan = plan
        self._runner = runner
        self._unstarted: deque[Task] = deque()
        self._orphans: list[int] = []  # requests in the engine whose episodes were aborted
        self.busy = False

    def add(self, requests: Sequence[Task]) -> None:
        self.busy = True
        if self._runner:
            self._unstarted.extend(requests)

    def abort(self, ids: Collection[int]) -> None:
        if self._runner:
            aborted = set(ids)
            self._unstarted = deque(task for task in self._unstarted if task.id not in aborted)
            self._orphans += self._runner.cancel(aborted)

    def waiting(self) -> list[int]:
        return [task.id for task in self._unstarted]

    def step(self, version: int) -> list[Drawn]:
        own_orders, ended = self._orders(self._runner) if self._runner else (None, [])
        orders: EngineOrders = self._rank.from_first(own_orders, self._plan.tensor_parallel)
        self.busy = orders.busy
        if orders.abort:
            self._engine.abort(orders.abort)
        if orders.add:
            self._engine.add(orders.add)
        if self._engine.busy or (self._runner and self._runner.in_a_call):
            self._rank.tick()
        completions = self._engine.step() if self._engine.busy else []
        if self._runner:
            self._runner.answer(completions, version)
        return ended

    def pause(self, version: int) -> list[Drawn]:
        completions = self._engine.pause()
        if self._runner:
            self._runner.answer(completions, version)
        return []

    def _orders(self, runner: EpisodeRunner) -> tuple[EngineOrders, list[Drawn]]:
        if self._unstarted and not self._engine.waiting():
            count = min(len(self._unstarted), self._plan.max_requests)
            runner.start([self._unstarted.popleft() for _ in range(count)])
        waits_for_tools = runner.busy and not self._engine.busy
        requests, ended = runner.news(TOOL_WAIT_SECONDS if waits_for_tools else 0)
        orders = EngineOrders(self._orphans, requests, runner.busy or bool(self._unstarted))
        self._orphans = []
        return orders, ended
