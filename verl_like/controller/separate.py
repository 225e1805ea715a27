"""Engines on devices of their own. Each has a pool to itself, so that it can fail and restart alone."""

import logging
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from verl_like.controller.engines import EngineGroup
from verl_like.controller.group import WorkerGroup
from verl_like.controller.pool import ResourcePool
from verl_like.controller.watchdog import Call, wait_for_any
from verl_like.errors import WorkerError
from verl_like.rollout.messages import Instruction, Report
from verl_like.rollout.transfer import ChannelSpec
from verl_like.workers.rollout import SeparateRolloutWorker
from verl_like.workers.sender import WeightSender

log = logging.getLogger(__name__)
MOST_FAILURES = 3  # in a row: of one engine without a response in between, or of a transfer
MOST_TRANSFER_SECONDS = 120.0  # for one bucket; it ends the wait for an engine that died at the wrong moment


@dataclass(eq=False)
class Member:
    number: int
    pool: ResourcePool
    building: Future[EngineGroup] | None = None
    group: EngineGroup | None = None
    version: int | None = None  # of its weights
    failures: int = 0


class SeparateEngines:
    """`build` makes an engine in a pool, given its number. It runs in the background."""

    shares_devices = False

    def __init__(
        self,
        trainer_pool: ResourcePool,
        pools: list[ResourcePool],
        build: Callable[[ResourcePool, int], EngineGroup],
        dtype: str,
    ) -> None:
        self._trainer_pool = trainer_pool
        self.count = len(pools)
        self._build = build
        self._dtype = dtype
        self._builders = ThreadPoolExecutor(len(pools))
        self._members = [Member(number, pool) for number, pool in enumerate(pools)]
        self._sender = WorkerGroup(trainer_pool, "weight sender", WeightSender)
        self._channel: ChannelSpec | None = None
        self._channel_members: list[Member] = []
        self._losses: list[tuple[int, Report]] = []

    def start(self) -> None:
        for member in self._members:
            self._start_building(member)

    def wait_until_built(self) -> None:
        """An engine that fails now would fail again, so the run ends."""
        for member in self._members:
            assert member.building is not None
            member.building.result()

    def close(self) -> None:
        """A builder that outlived the connection to Ray would start a new cluster with its next call."""
        for member in self._members:
            member.pool.kill_ranks()
        self._builders.shutdown(cancel_futures=True)

    def serving(self) -> list[int]:
        return [member.number for member in self._members if member.group and member.group.call]

    def can_resume(self) -> bool:
        return any(member.building and member.building.done() for member in self._members)

    def resume(self, version: int) -> None:
        self._admit_the_built()
        self._bring_to(version)
        for member in self._members:
            member.pool.stage = self._trainer_pool.stage
            if member.group and not member.group.call:
                member.group.serve(version)

    def instruct(self, engine: int, instruction: Instruction) -> None:
        group = self._members[engine].group
        if group:
            group.instruct(0, instruction)

    def reports(self, seconds: float, working: Collection[int]) -> list[tuple[int, Report]]:
        groups = {member: member.group for member in self._members if member.group and member.group.call}
        wait_for_any([group.call for group in groups.values() if group.call], seconds)
        reports = []
        for member, group in groups.items():
            try:
                reports += self._numbered(member, group.reports(0, has_work=member.number in working))
            except WorkerError as error:
                self._restart(member, error)
        return reports + self._take_losses()

    def pause(self) -> list[tuple[int, Report]]:
        groups = {member: member.group for member in self._members if member.group}
        for group in groups.values():
            group.tell_to_pause()
        reports = []
        for member, group in groups.items():
            try:
                reports += self._numbered(member, group.pause())
            except WorkerError as error:
                self._restart(member, error)
        return reports + self._take_losses()

    def _numbered(self, member: Member, reports: list[tuple[int, Report]]) -> list[tuple[int, Report]]:
        if any(not drawn.is_paused for _, report in reports for drawn in report.drawn):
            member.failures = 0
        return [(member.number, report) for _, report in reports]

    def _take_losses(self) -> list[tuple[int, Report]]:
        losses = self._losses
        self._losses = []
        return losses

    def _start_building(self, member: Member) -> None:
        member.building = self._builders.submit(self._build, member.pool, member.number)

    def _restart(self, member: Member, error: WorkerError) -> None:
        member.failures += 1
        if member.failures >= MOST_FAILURES:
            raise WorkerError(f"Engine {member.number} has failed {member.failures} times in a row. {error}")
        log.warning("Engine %d restarts, and the others take its responses. %s", member.number, error)
        member.group = None
        member.version = None
        self._channel = None
        self._losses.append((member.number, Report(lost=True)))
        member.pool.restart()
        self._start_building(member)

    def _admit_the_built(self) -> None:
        for member in self._members:
            building = member.building
            if not (building and building.done()):
                continue
            member.building = None
            try:
                member.group = building.result()
            except WorkerError as error:
                self._restart(member, error)
            else:
                if member.failures:
                    log.info("Engine %d has rejoined.", member.number)

    def _bring_to(self, version: int) -> None:
        """Give the actor's weights to the engines that lack them. None of those is serving."""
        failure = None
        for _ in range(MOST_FAILURES):
            stale = [member for member in self._members if member.group and member.version != version]
            if not stale:
                return
            failure = self._transfer(stale)
            if failure is None:
                for member in stale:
                    member.version = version
                return
            self._channel = None
        raise WorkerError(f"The weights could not be sent to the engines in {MOST_FAILURES} attempts: {failure}")

    def _transfer(self, members: list[Member]) -> str | None:
        """Returns what went wrong, if anything did."""
        channel = self._channel_to(members)
        receiving: dict[Member, Call] = {}
        first_rank = 1
        for member in members:
            assert member.group is not None
            receiving[member] = member.group.start(SeparateRolloutWorker.receive_weights, channel, first_rank)
            first_rank += member.pool.size
        failures = self._sender.call_all(WeightSender.send, channel, self._dtype)
        for member, call in receiving.items():
            try:
                failures += member.pool.results_of(call)
            except WorkerError as error:
                failures.append(str(error))
                self._restart(member, error)
        return next(filter(None, failures), None)

    def _channel_to(self, members: list[Member]) -> ChannelSpec:
        """The last one, if it has these members and has not failed."""
        if self._channel is None or members != self._channel_members:
            pool = self._trainer_pool
            ranks = 1 + sum(member.pool.size for member in members)
            seconds = min(MOST_TRANSFER_SECONDS, pool.stall_timeout / 2)
            self._channel = ChannelSpec(f"weights {uuid.uuid4()}", pool.join(), ranks, seconds)
            self._channel_members = members
        return self._channel
