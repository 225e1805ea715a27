"""Episodes as coroutines in a thread of their own. The engine's thread exchanges requests and completions with it."""

import asyncio
import contextlib
import itertools
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import replace

from verl_like.agents.episode import Episode, Task
from verl_like.agents.registry import Agents
from verl_like.agents.session import Session
from verl_like.rollout.engine import Completion, Request

IDLE_SECONDS = 0.05


class EpisodeRunner:
    def __init__(self, agents: Agents, max_length: int) -> None:
        self._agents, self._max_length = agents, max_length
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._ids = itertools.count()
        self._events: queue.SimpleQueue[tuple[Request, Future[Completion]] | Future[Episode]] = queue.SimpleQueue()
        self._episodes: set[Future[Episode]] = set()
        self._waiting: dict[int, Future[Completion]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._episodes)

    @property
    def in_a_call(self) -> bool:
        """Calls have deadlines, so waiting for one is no stall."""
        return any(guard.pending for guard in self._agents.toolbox.guards.values())

    def start(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            session = Session(self._agents.toolbox, task, self._max_length, self._complete)
            episode = asyncio.run_coroutine_threadsafe(session.run(self._agents.loop), self._loop)
            self._episodes.add(episode)
            episode.add_done_callback(self._events.put)
        # The first turns reach the engine together, so that a group can share its prompt.
        wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop)], 5)

    def exchange(self, completions: Sequence[Completion], idle: bool) -> tuple[list[Request], list[Episode]]:
        """New requests, and the episodes that have ended. If the engine is `idle`, this waits a moment for any."""
        for completion in completions:
            with contextlib.suppress(InvalidStateError):  # its loop no longer waits for it
                self._waiting.pop(completion.id).set_result(completion)
        requests, ended = [], []
        with contextlib.suppress(queue.Empty):
            while True:
                event = self._events.get(timeout=IDLE_SECONDS * idle)
                idle = False
                if not isinstance(event, tuple):
                    if event in self._episodes:
                        self._episodes.remove(event)
                        ended.append(event.result())
                elif not event[1].cancelled():
                    requests.append(event[0])
                    self._waiting[event[0].id] = event[1]
        return requests, ended

    def cancel(self) -> None:
        """Drop the episodes that still run. Their tools are cancelled, and released."""
        for episode in self._episodes:
            episode.cancel()
        self._episodes.clear()
        self._waiting.clear()

    async def _complete(self, request: Request) -> Completion:
        answer: Future[Completion] = Future()
        self._events.put((replace(request, id=next(self._ids)), answer))
        return await asyncio.wrap_future(answer)
