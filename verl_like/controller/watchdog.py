"""Waiting for ranks in a way that always ends: with their results, or with who failed and why."""

import math
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from verl_like.controller.failures import explained, stacks_of, value_of
from verl_like.errors import Abandoned, WorkerError

GRACE_SECONDS = 2.0  # for the first cause to arrive: its victims' errors may overtake it
PULSE_SECONDS = 1.0


class Call:
    """A method that is running on every rank. `what` names it in messages."""

    def __init__(self, hosts: Sequence[Any], references: Sequence[Any], what: str, stall_seconds: float) -> None:
        self._hosts = hosts
        self._what = what
        self._stall_seconds = stall_seconds
        self._running = {reference: rank for rank, reference in enumerate(references)}
        self._failures: dict[int, RayError] = {}
        self._abandoned = False
        self._end_of_grace = math.inf
        self._pulse = _Pulse(hosts)
        self.done = False

    def poll(self, seconds: float) -> list[tuple[int, Any]]:
        """The results that have come, each with its rank; of a generator, its items. Waits up to `seconds` for one."""
        results: list[tuple[int, Any]] = []
        while self._running and (ready := ray.wait(list(self._running), timeout=seconds)[0]):
            self._receive(ready[0], results)
            seconds = 0
        self._raise_for_failures()
        self.done = not self._running
        return results

    def excuse_silence(self) -> None:
        """The ranks have nothing to do at present, so it is no stall if they show no progress."""
        self._pulse.restart()

    def _receive(self, reference: Any, results: list[tuple[int, Any]]) -> None:
        rank = self._running[reference]
        try:
            if isinstance(reference, ray.ObjectRefGenerator):
                results.append((rank, ray.get(next(reference))))
                return
            results.append((rank, ray.get(reference)))
        except StopIteration:
            pass
        except RayError as error:
            if isinstance(getattr(error, "cause", None), Abandoned):
                self._abandoned = True
            else:
                self._failures[rank] = error
                self._end_of_grace = min(self._end_of_grace, time.monotonic() + GRACE_SECONDS)
        del self._running[reference]

    def _raise_for_failures(self) -> None:
        stuck = sorted(self._running.values())
        if self._failures and (not stuck or time.monotonic() > self._end_of_grace):
            raise explained(self._hosts, self._failures, stuck, self._what)
        if stuck and self._pulse.silence() > self._stall_seconds:
            raise WorkerError(
                f"Stalled in {self._what}: no rank has made progress for {self._stall_seconds:g} s "
                f"(trainer.stall_timeout).\n{stacks_of(self._hosts, stuck)}"
            )
        if self._abandoned and not stuck:
            raise Abandoned


def wait_for_any(calls: Sequence[Call], seconds: float) -> None:
    """Return as soon as one of the calls has something for `poll`."""
    references = [reference for call in calls for reference in call._running]
    if references:
        ray.wait(references, timeout=seconds)
    else:
        time.sleep(seconds)


class _Pulse:
    """Asks the ranks for their progress counters now and then, without ever waiting for an answer."""

    def __init__(self, hosts: Sequence[Any]) -> None:
        self._hosts = hosts
        self._counts: dict[int, int | None] = {}
        self._questions: dict[Any, int] = {}  # the rank that each was put to
        self.restart()

    def restart(self) -> None:
        self._last_change = time.monotonic()
        self._last_look = self._last_change

    def silence(self) -> float:
        """Seconds since any rank was last seen to make progress."""
        now = time.monotonic()
        if now > self._last_look + PULSE_SECONDS:
            self._last_look = now
            if self._read_answers():
                self._last_change = now
            self._ask()
        return self._last_look - self._last_change

    def _read_answers(self) -> bool:
        """Whether any counter has moved."""
        if not self._questions:
            return False
        before = dict(self._counts)
        answers, _ = ray.wait(list(self._questions), num_returns=len(self._questions), timeout=0)
        for answer in answers:
            self._counts[self._questions.pop(answer)] = value_of(answer)
        return self._counts != before

    def _ask(self) -> None:
        asked = set(self._questions.values())
        for rank, host in enumerate(self._hosts):
            if rank not in asked:
                self._questions[host.progress.remote()] = rank
