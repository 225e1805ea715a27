"""Waiting for ranks in a way that always ends: with their results, or with who failed and why."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from verl_like.errors import Abandoned, InputError, OutOfMemory, WorkerError

POLL_SECONDS = 0.25
GRACE_SECONDS = 2.0  # for the first cause to arrive: its victims' errors may overtake it


class Watchdog:
    def __init__(self, hosts: Sequence[Any], stopping: Callable[[], bool]) -> None:
        self._hosts, self._stopping = hosts, stopping
        self._told_to_stop = False

    def results(self, calls: Sequence[Any], what: str, stall_seconds: float) -> Iterator[tuple[int, Any]]:
        """Each rank's result as it comes; of a streaming call, each item. `what` names the call in messages."""
        pending = {call: rank for rank, call in enumerate(calls)}
        failures: dict[int, RayError] = {}
        pulse, abandoned, deadline = _Pulse(self._hosts), False, float("inf")
        while pending and time.monotonic() < deadline:
            self._pass_on_stop()
            for call in ray.wait(list(pending), timeout=POLL_SECONDS)[0]:
                streams = isinstance(call, ray.ObjectRefGenerator)
                rank = pending[call] if streams else pending.pop(call)
                try:
                    result = ray.get(next(call) if streams else call)
                except StopIteration:
                    del pending[call]
                except RayError as error:
                    pending.pop(call, None)
                    if isinstance(getattr(error, "cause", None), Abandoned):
                        abandoned = True
                    else:
                        failures[rank], deadline = error, min(deadline, time.monotonic() + GRACE_SECONDS)
                else:
                    yield rank, result
            if pending and pulse.silence() > stall_seconds:
                raise WorkerError(
                    f"Stalled in {what}: no rank has made progress for {stall_seconds:g} s "
                    f"(trainer.stall_timeout).\n{self._stacks(sorted(pending.values()))}"
                )
        if failures:
            raise self._explained(failures, sorted(pending.values()), what)
        if abandoned:
            raise Abandoned

    def _pass_on_stop(self) -> None:
        if self._stopping() != self._told_to_stop:
            self._told_to_stop = not self._told_to_stop
            for host in self._hosts:
                host.ask_to_stop.remote(self._told_to_stop)

    def _explained(self, failures: dict[int, RayError], stuck: list[int], what: str) -> Exception:
        def is_victim(rank: int) -> bool:
            return isinstance(failures[rank], RayTaskError) and "Connection" in str(failures[rank].cause)

        rank = min(failures, key=lambda rank: (isinstance(failures[rank], RayTaskError), is_victim(rank)))
        error = failures[rank]
        if not isinstance(error, RayTaskError):
            return WorkerError(f"Rank {rank} died in {what}: {_cause_of_death(error)}\n{self._stacks(stuck)}".rstrip())
        if isinstance(error.cause, InputError):
            return InputError(str(error.cause))
        if isinstance(error.cause, torch.OutOfMemoryError):
            return OutOfMemory(f"Rank {rank} ran out of memory in {what}: {str(error.cause).split('. GPU')[0]}.")
        trace = str(error).partition("\n")[2].rstrip()  # the first line names Ray's task
        return WorkerError(f"Rank {rank} raised in {what}:\n{trace}\n{self._stacks(stuck)}".rstrip())

    def _stacks(self, ranks: list[int]) -> str:
        asked = [self._hosts[rank].stack.remote() for rank in ranks]
        answered = ray.wait(asked, num_returns=len(asked), timeout=5)[0] if asked else []
        places = defaultdict(list)
        for rank, answer in zip(ranks, asked, strict=True):
            stack = _value(answer) if answer in answered else None
            places[f"waiting at:\n{stack}" if stack else "not answering.\n"].append(str(rank))
        return "".join(f"Rank {', '.join(members)}: {place}" for place, members in places.items())


class _Pulse:
    """Asks the ranks for their progress counters now and then, without ever waiting for an answer."""

    def __init__(self, hosts: Sequence[Any]) -> None:
        self._hosts = hosts
        self._counts: dict[int, int | None] = {}
        self._asked: dict[Any, int] = {}
        self._last_change = self._last_look = time.monotonic()

    def silence(self) -> float:
        if (now := time.monotonic()) > self._last_look + 1:
            self._last_look = now
            for answer in (
                ray.wait(list(self._asked), num_returns=len(self._asked), timeout=0)[0] if self._asked else ()
            ):
                rank, count = self._asked.pop(answer), _value(answer)
                if self._counts.get(rank) != count:
                    self._counts[rank], self._last_change = count, now
            idle = set(range(len(self._hosts))) - set(self._asked.values())
            self._asked |= {self._hosts[rank].progress.remote(): rank for rank in idle}
        return self._last_look - self._last_change


def _value(answer: Any) -> Any:
    try:
        return ray.get(answer)
    except RayError:
        return None


def _cause_of_death(error: RayError) -> str:
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    return " ".join(lines)[:600]
