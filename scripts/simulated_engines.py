"""Engines and a reward that only pretend, on a clock of their own, for the real rollout service."""

import heapq
import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from verl_like.rewards.outcome import Outcome
from verl_like.rollout.engine import Completion, Request
from verl_like.rollout.messages import Drawn, Instruction, Report
from verl_like.sampling.samples import Sample
from verl_like.sampling.scoring import Pending


@dataclass(frozen=True)
class Costs:
    """The defaults are those of a 4B model in the native engine on one H200."""

    seconds_per_position: float = 2.6e-3  # with one row
    seconds_per_row: float = 3.5e-6  # which makes 3.5 ms with 256 rows
    seconds_per_cached_token: float = 147_456 / 4.3e12  # each position reads every row's cache
    seconds_per_prefilled_token: float = 8e9 / 600e12
    rows: int = 512
    cache_tokens: int = 500_000
    mean_length: int = 1500  # lengths are geometric
    tick_seconds: float = 0.25  # between two looks of the driver


def length_of(request: Request, mean_length: int) -> int:
    """It follows from the request's seed alone, like a real response's."""
    uniform = (request.seed % 2**31 + 0.5) / 2**31
    return min(request.max_tokens, 1 + int(-mean_length * math.log(uniform)))


class Row(NamedTuple):
    """A running request. Its start and end are on its engine's count of decoded positions."""

    end: int
    id: int
    start: int
    prefilled: int


@dataclass
class SimulatedEngine:
    costs: Costs
    version: int = 0
    waiting: deque[Request] = field(default_factory=deque)
    running: list[Row] = field(default_factory=list)  # a heap: the next to end comes first
    report: Report = field(default_factory=Report)
    position: int = 0
    cached: int = 0
    seconds_owed: float = 0.0

    def follow(self, instruction: Instruction) -> None:
        self.report.instructions += 1
        aborted = set(instruction.abort)
        if aborted:
            self.waiting = deque(request for request in self.waiting if request.id not in aborted)
            self.running = sorted(row for row in self.running if row.id not in aborted)
            self.cached = sum(map(self._cached_by, self.running))
        for _ in range(min(instruction.give_back, len(self.waiting))):
            self.report.given_back.append(self.waiting.pop().id)
        self.waiting.extend(instruction.add)

    def work(self, seconds: float) -> None:
        """Rows start only while the cache has room. They may then outgrow it, where a real engine would pause one."""
        costs = self.costs
        while self.waiting and len(self.running) < costs.rows and self.cached < costs.cache_tokens:
            self._start(self.waiting.popleft())
        if not self.running:
            return
        self.report.busy_seconds += seconds
        per_position = costs.seconds_per_position
        per_position += len(self.running) * costs.seconds_per_row + self.cached * costs.seconds_per_cached_token
        positions = max(0, int((seconds - self.seconds_owed) / per_position))
        self.seconds_owed += positions * per_position - seconds
        self.position += positions
        self.cached += positions * len(self.running)
        while self.running and self.running[0].end <= self.position:
            row = heapq.heappop(self.running)
            self.cached -= self._cached_by(row)
            self._report(row.id, row.end - row.start, "stop")

    def pause(self) -> None:
        for row in self.running:
            self._report(row.id, self.position - row.start, "abort")
        for request in self.waiting:
            self._report(request.id, 0, "abort")
        self.running = []
        self.waiting.clear()
        self.cached = 0

    def take_report(self) -> Report:
        report = self.report
        report.waiting = len(self.waiting)
        self.report = Report()
        return report

    def _start(self, request: Request) -> None:
        left = length_of(request, self.costs.mean_length) - len(request.drawn_ids)
        prefilled = len(request.prompt_ids) + len(request.drawn_ids)
        heapq.heappush(self.running, Row(self.position + left, request.id, self.position, prefilled))
        self.cached += prefilled
        self.seconds_owed += prefilled * self.costs.seconds_per_prefilled_token

    def _cached_by(self, row: Row) -> int:
        return row.prefilled + self.position - row.start

    def _report(self, request_id: int, tokens: int, reason: str) -> None:
        completion = Completion(request_id, np.zeros(tokens, np.int8), None, reason)
        self.report.drawn.append(Drawn.by(self.version, completion))


class SimulatedEngines:
    """`sync_seconds` pass whenever they take new weights."""

    def __init__(self, count: int, shares_devices: bool, costs: Costs, sync_seconds: float = 0.0) -> None:
        self.count = count
        self.shares_devices = shares_devices
        self.now = 0.0
        self.busy_seconds = 0.0
        self.engines = [SimulatedEngine(costs) for _ in range(count)]
        self._costs = costs
        self._sync_seconds = sync_seconds
        self._is_serving = False

    def serving(self) -> list[int]:
        return list(range(self.count)) if self._is_serving else []

    def can_resume(self) -> bool:
        return not self._is_serving

    def resume(self, version: int) -> None:
        if version != self.engines[-1].version:
            self.now += self._sync_seconds
        for engine in self.engines:
            engine.version = version
        self._is_serving = True

    def instruct(self, engine: int, instruction: Instruction) -> None:
        self.engines[engine].follow(instruction)

    def reports(self, seconds: float, working: object) -> list[tuple[int, Report]]:
        if seconds:
            self.tick()
        reports = [engine.take_report() for engine in self.engines]
        self.busy_seconds += sum(report.busy_seconds for report in reports)
        return list(enumerate(reports))

    def pause(self) -> list[tuple[int, Report]]:
        for engine in self.engines:
            engine.pause()
        self._is_serving = False
        return self.reports(0, ())

    def tick(self) -> None:
        self.now += self._costs.tick_seconds
        if self._is_serving:
            for engine in self.engines:
                engine.work(self._costs.tick_seconds)


class InstantScoring:
    """A response's score is whether its length is odd."""

    def submit(self, prompt: object, group: int, drawn: Drawn, validating: bool) -> Pending:
        outcome = Outcome(len(drawn.completion.token_ids) % 2)
        return Pending(Sample(prompt, group, drawn.completion, None, outcome, drawn.versions))

    def awaits_batch(self, score: Pending) -> bool:
        return False

    def sample_of(self, score: Pending) -> Sample:
        return score.sample

    def score_batch(self, scores: object) -> None:
        """No score waits for a batch."""

    def warn_of_failures(self, scores: object) -> None:
        """Nothing fails."""

    def cancel(self, scores: object) -> None:
        """Nothing is under way."""
