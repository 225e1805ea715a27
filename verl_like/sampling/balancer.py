"""Which engine works on which request. Work is dealt out evenly, and what then waits in a queue can move."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from verl_like.dispatch import balance
from verl_like.rollout.engine import Request
from verl_like.rollout.messages import Report


class Balancer:
    def __init__(self) -> None:
        self._engine_of: dict[int, int] = {}  # by request
        self._requests_of: dict[int, set[int]] = defaultdict(set)  # by engine
        self._waiting: Counter[int] = Counter()  # requests in each engine's queue, as last reported
        self._unanswered: Counter[int] = Counter()  # instructions that no report of the engine has mentioned yet

    def working(self) -> set[int]:
        return {engine for engine, requests in self._requests_of.items() if requests}

    def requests_of(self, engine: int) -> list[int]:
        return list(self._requests_of[engine])

    def deal(self, requests: Sequence[Request], engines: Sequence[int]) -> dict[int, list[Request]]:
        """The costliest piece first, and each to the engine with the least work. Each engine's are in their order."""
        pieces = _pieces(requests, math.ceil(len(requests) / len(engines)))
        costs = [len(piece[0].prompt_ids) + sum(request.max_tokens for request in piece) for piece in pieces]
        loads = [self._load(engine) * requests[0].max_tokens for engine in engines]
        dealt = {}
        for engine, indices in zip(engines, balance(costs, len(engines), loads), strict=True):
            if indices:
                dealt[engine] = [request for index in indices for request in pieces[index]]
                for request in dealt[engine]:
                    self._engine_of[request.id] = engine
                    self._requests_of[engine].add(request.id)
        return dealt

    def remove(self, request_id: int) -> int | None:
        """Returns the engine that had the request."""
        engine = self._engine_of.pop(request_id, None)
        if engine is not None:
            self._requests_of[engine].remove(request_id)
        return engine

    def note_instruction(self, engine: int) -> None:
        self._unanswered[engine] += 1

    def note_report(self, engine: int, report: Report) -> None:
        self._waiting[engine] = report.waiting
        self._unanswered[engine] = 0 if report.lost else max(0, self._unanswered[engine] - report.instructions)

    def surplus(self, engines: Sequence[int]) -> dict[int, int]:
        """How many waiting requests each engine should give back, because another has no queue and less work.

        A move at most evens out its two engines, so no request goes back and forth.
        """
        settled = [engine for engine in engines if not self._unanswered[engine]]
        queued = sorted((engine for engine in settled if self._waiting[engine]), key=self._load, reverse=True)
        free = sorted((engine for engine in settled if not self._waiting[engine]), key=self._load)
        surplus = {}
        for giver, taker in zip(queued, free, strict=False):
            count = min(self._waiting[giver], (self._load(giver) - self._load(taker)) // 2)
            if count > 0:
                surplus[giver] = count
        return surplus

    def _load(self, engine: int) -> int:
        return len(self._requests_of[engine])


def _pieces(requests: Sequence[Request], most: int) -> list[list[Request]]:
    """Adjacent requests for one prompt stay together, and share its cache, unless an engine would go without work."""
    pieces = []
    for _, adjacent in itertools.groupby(requests, lambda request: request.prompt_ids.tobytes()):
        group = list(adjacent)
        pieces += [group[start : start + most] for start in range(0, len(group), most)]
    return pieces
