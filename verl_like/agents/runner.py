"""Episodes as coroutines in a thread of their own. The engine's thread exchanges requests and completions with it."""

import asyncio
import contextlib
import itertools
import queue
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass, replace

import numpy as np

from verl_like.agents.episode import Episode, Task
from verl_like.agents.registry import Agents
from verl_like.agents.session import Session
from verl_like.rewards.event_loop import JobLoop
from verl_like.rollout.engine import Completion, Request
from verl_like.rollout.messages import Drawn, VersionSpan, merged

FIRST_TURN_SECONDS = 5.0


@dataclass
class Turn:
    """One request of an episode to the engine."""

    task_id: int
    request: Request
    answer: Future[Completion]
    drawn: Drawn | None = None  # so far

    def is_trained_in(self, sequence: Episode) -> bool:
        assert self.drawn is not None
        drawn_ids = self.drawn.completion.token_ids
        start = len(self.request.prompt_ids) - len(sequence.prompt_ids)
        if start < 0 or not sequence.mask[start : start + len(drawn_ids)].all():
            return False
        ids = np.concatenate([sequence.prompt_ids, sequence.token_ids[: start + len(drawn_ids)]])
        return np.array_equal(ids, np.concatenate([self.request.prompt_ids, drawn_ids]))


class EpisodeRunner:
    def __init__(self, agents: Agents, max_length: int) -> None:
        agents.start()
        self._agents = agents
        self._max_length = max_length
        self._loop = JobLoop()  # it outlives a `sys.exit` in users' code
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._turn_ids = itertools.count()
        self._events: queue.SimpleQueue[Turn | int] = queue.SimpleQueue()  # a new turn, or the id of an ended task
        self._episodes: dict[int, Future[Episode]] = {}
        self._turns: dict[int, Turn] = {}  # those that the engine has
        self._answered: dict[int, list[Turn]] = defaultdict(list)  # by task

    @property
    def busy(self) -> bool:
        return bool(self._episodes)

    @property
    def in_a_call(self) -> bool:
        """Calls have deadlines, so waiting for one is no stall."""
        return self._agents.in_a_call

    def start(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._start(task)
        # The first turns reach the engine together, so that a group can share its prompt.
        wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop)], FIRST_TURN_SECONDS)

    def answer(self, completions: Sequence[Completion], version: int) -> None:
        """Hand each episode its turn's completion. A paused turn is asked for again, and its episode never knows."""
        for completion in completions:
            turn = self._turns.pop(completion.id, None)
            if turn is None:  # its episode was cancelled
                continue
            turn.drawn = Drawn.by(version, completion).after(turn.drawn)
            if turn.drawn.is_paused:
                self._events.put(turn)
                continue
            with contextlib.suppress(InvalidStateError):  # its loop no longer waits for it
                turn.answer.set_result(turn.drawn.completion)
                if turn.task_id in self._episodes:
                    self._answered[turn.task_id].append(turn)

    def news(self, seconds: float) -> tuple[list[Request], list[Drawn]]:
        """New requests, and the episodes that have ended. Waits up to `seconds` for any."""
        requests = []
        ended = []
        for event in self._take_events(seconds):
            if not isinstance(event, Turn):
                if event in self._episodes:
                    ended.append(self._with_versions(self._episodes.pop(event).result()))
            elif event.task_id in self._episodes and not event.answer.cancelled():
                self._turns[event.request.id] = event
                requests.append(event.drawn.resuming(event.request) if event.drawn else event.request)
        return requests, ended

    def cancel(self, task_ids: Collection[int]) -> list[int]:
        """Drop these episodes. Their tools are cancelled, and released. Returns their requests in the engine."""
        for task_id in self._episodes.keys() & task_ids:
            self._episodes.pop(task_id).cancel()
            self._answered.pop(task_id, None)
        orphans = [turn_id for turn_id, turn in self._turns.items() if turn.task_id not in self._episodes]
        for turn_id in orphans:
            del self._turns[turn_id]
        return orphans

    def close(self) -> None:
        self.cancel(list(self._episodes))
        self._agents.close()

    def _start(self, task: Task) -> None:
        session = Session(self._agents.toolbox, task, self._max_length, self._complete)
        episode = asyncio.run_coroutine_threadsafe(session.run(self._agents.loop), self._loop)
        self._episodes[task.id] = episode
        episode.add_done_callback(lambda _: self._events.put(task.id))

    def _take_events(self, seconds: float) -> Iterator[Turn | int]:
        with contextlib.suppress(queue.Empty):
            yield self._events.get(timeout=seconds)
            while True:
                yield self._events.get_nowait()

    def _with_versions(self, episode: Episode) -> Drawn:
        """If the loop did not return just the tokens that it drew, they all count as of the oldest version."""
        turns = self._answered.pop(episode.id, [])
        sequences = (*episode.earlier, episode)
        sampled = sum(int(sequence.mask.sum()) for sequence in sequences)
        spans = _versions_of(turns)
        if episode.earlier:  # its sequences may have been drawn in any order
            in_order = _versions_of([turn for sequence in sequences for turn in turns if turn.is_trained_in(sequence)])
        else:
            in_order = spans
        if spans and sum(span.tokens for span in in_order) != sampled:
            return Drawn(episode, merged([VersionSpan(min(span.version for span in spans), sampled)]))
        return Drawn(episode, in_order)

    async def _complete(self, request: Request) -> Completion:
        turn = Turn(request.id, replace(request, id=next(self._turn_ids)), Future())
        self._events.put(turn)
        return await asyncio.wrap_future(turn.answer)


def _versions_of(turns: Sequence[Turn]) -> tuple[VersionSpan, ...]:
    return merged(span for turn in turns if turn.drawn for span in turn.drawn.versions)
