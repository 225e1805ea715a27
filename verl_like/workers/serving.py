"""An engine's loop: follow the driver's instructions, generate, report."""

import itertools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from verl_like.parallel.rank import Rank
from verl_like.rollout.engine import Engine
from verl_like.rollout.messages import Instruction, Report
from verl_like.workers.generators import Generator

REPORT_SECONDS = 0.1  # fewer and longer reports cost the driver less
QUIET_REPORT_SECONDS = 1.0  # while no response ends
IDLE_SECONDS = 0.5
STEPS_BETWEEN_LOOKS = 8  # at the inbox, where the ranks of an engine must agree on each look


class Inbox:
    """Instructions arrive on several threads, in any order. They leave in the order of their numbers."""

    def __init__(self) -> None:
        self._arrived: dict[int, Instruction] = {}
        self._next_number = 0
        self._change = threading.Condition()

    def put(self, number: int, instruction: Instruction) -> None:
        with self._change:
            self._arrived[number] = instruction
            self._change.notify()

    def take(self, seconds: float) -> list[Instruction]:
        """Waits up to `seconds` for one. What follows a pause stays."""
        taken: list[Instruction] = []
        with self._change:
            self._change.wait_for(lambda: self._next_number in self._arrived, seconds)
            while self._next_number in self._arrived and not (taken and taken[-1].pause):
                taken.append(self._arrived.pop(self._next_number))
                self._next_number += 1
        return taken


@dataclass
class Server:
    """Of the `engine_ranks` adjacent ranks that form an engine, only the first gets instructions and reports."""

    rank: Rank
    engine_ranks: int
    engine: Engine
    generator: Generator
    inbox: Inbox

    def serve(self, version: int) -> Iterator[Report]:
        """Until an instruction says to pause."""
        report = Report()
        reported_at = time.monotonic()
        for step in itertools.count():
            instructions = self._instructions(step)
            for instruction in instructions:
                self._follow(instruction, report)
            pauses = any(instruction.pause for instruction in instructions)
            if pauses:
                report.drawn += self.generator.pause(version)
            elif self.generator.busy:
                self._step(version, report)

            if pauses or self._is_due(report, time.monotonic() - reported_at):
                if self._is_first:
                    report.waiting = len(self.generator.waiting())
                    yield report
                report = Report()
                reported_at = time.monotonic()
            if pauses:
                return

    @property
    def _is_first(self) -> bool:
        return self.rank.index % self.engine_ranks == 0

    def _instructions(self, step: int) -> list[Instruction]:
        if self.generator.busy and self.engine_ranks > 1 and step % STEPS_BETWEEN_LOOKS:
            return []
        seconds = 0 if self.generator.busy else IDLE_SECONDS
        own = self.inbox.take(seconds) if self._is_first else None
        return self.rank.from_first(own, self.engine_ranks)

    def _follow(self, instruction: Instruction, report: Report) -> None:
        report.instructions += 1
        if instruction.abort:
            self.generator.abort(instruction.abort)
        if instruction.give_back:
            last = self.generator.waiting()[-instruction.give_back :]
            self.generator.abort(last)
            report.given_back += last
        if instruction.add:
            self.generator.add(instruction.add)

    def _step(self, version: int, report: Report) -> None:
        was_decoding = self.engine.busy  # an episode may only be waiting for its tools
        start = time.monotonic()
        report.drawn += self.generator.step(version)
        if was_decoding:
            report.busy_seconds += time.monotonic() - start

    def _is_due(self, report: Report, seconds: float) -> bool:
        has_news = bool(report.drawn or report.instructions)
        if not self.generator.busy:
            return has_news or report.busy_seconds > 0
        return seconds > (REPORT_SECONDS if has_news else QUIET_REPORT_SECONDS)
