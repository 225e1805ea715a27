"""The engines as the rollout service sees them, and those that share the trainer's ranks."""

import time
from collections import Counter
from collections.abc import Collection
from typing import Any, Protocol

from verl_like.controller.group import WorkerGroup
from verl_like.controller.pool import ResourcePool
from verl_like.controller.watchdog import Call
from verl_like.rollout.messages import Instruction, Report
from verl_like.workers.rollout import EngineWorker, RolloutWorker

PAUSE_POLL_SECONDS = 0.1


class Engines(Protocol):
    """Engines are known by their numbers."""

    count: int
    shares_devices: bool  # with the trainer, so that only one of them can work at a time

    def serving(self) -> list[int]:
        """The engines that take instructions at present."""

    def can_resume(self) -> bool:
        """Whether any engine could serve and does not."""

    def resume(self, version: int) -> None:
        """Let every engine that can serve do so, with the actor's weights. The trainer's ranks must be free."""

    def instruct(self, engine: int, instruction: Instruction) -> None: ...

    def reports(self, seconds: float, working: Collection[int]) -> list[tuple[int, Report]]:
        """Waits up to `seconds` for one. Only the engines that are `working` can stall."""

    def pause(self) -> list[tuple[int, Report]]:
        """Returns the last reports."""


class EngineGroup(WorkerGroup):
    """The engines in one pool. `call` runs while they serve."""

    role = "rollout"

    def __init__(self, pool: ResourcePool, worker_class: type[EngineWorker], *arguments: Any) -> None:
        super().__init__(pool, self.role, worker_class, *arguments)
        self.call: Call | None = None
        self._told_to_pause = False
        self.engines = range(self._pool.size // self._share_size)
        self._instructions_sent: Counter[int] = Counter()

    def serve(self, version: int) -> None:
        self.call = self.start(EngineWorker.serve, version)
        self._told_to_pause = False

    def instruct(self, engine: int, instruction: Instruction) -> None:
        """It does not wait. If the engine has failed, `reports` says so."""
        number = self._instructions_sent[engine]
        self._instructions_sent[engine] += 1
        self._send(engine * self._share_size, EngineWorker.instruct, (number, instruction), {})

    def reports(self, seconds: float, has_work: bool) -> list[tuple[int, Report]]:
        assert self.call is not None
        if not has_work:
            self.call.excuse_silence()
        return [(rank // self._share_size, report) for rank, report in self.call.poll(seconds)]

    def tell_to_pause(self) -> None:
        """It does not wait."""
        if self.call and not self._told_to_pause:
            self._told_to_pause = True
            for engine in self.engines:
                self.instruct(engine, Instruction(pause=True))

    def pause(self) -> list[tuple[int, Report]]:
        self.tell_to_pause()
        reports = []
        while self.call and not self.call.done:
            reports += self.reports(PAUSE_POLL_SECONDS, has_work=True)
        self.call = None
        return reports


class ColocatedEngines:
    """One engine on each of the trainer's ranks, or on each tensor-parallel group of them."""

    shares_devices = True

    def __init__(self, group: EngineGroup) -> None:
        self._group = group
        self.count = len(group.engines)

    def serving(self) -> list[int]:
        return list(self._group.engines) if self._group.call else []

    def can_resume(self) -> bool:
        return not self._group.call

    def resume(self, version: int) -> None:
        if self.can_resume():
            self._group.call_all(RolloutWorker.sync)
            self._group.serve(version)

    def instruct(self, engine: int, instruction: Instruction) -> None:
        self._group.instruct(engine, instruction)

    def reports(self, seconds: float, working: Collection[int]) -> list[tuple[int, Report]]:
        if not self._group.call:
            time.sleep(seconds)
            return []
        return self._group.reports(seconds, has_work=bool(working))

    def pause(self) -> list[tuple[int, Report]]:
        return self._group.pause()
