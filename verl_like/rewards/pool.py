"""Scoring in several processes while generation goes on, and the policy for what fails."""

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from verl_like.config.reward import RewardConfig
from verl_like.errors import RunError
from verl_like.rewards.function import WHOLE_STEP
from verl_like.rewards.outcome import Attempt, Outcome
from verl_like.rewards.process import ScoringProcess

log = logging.getLogger(__name__)
COROUTINES_PER_PROCESS = 64
Task = list[tuple[Attempt, Future[Outcome]]]


class RewardPool:
    """Checks the reward file when it is built. Each process is served by one thread."""

    def __init__(self, config: RewardConfig, environment: dict[str, str] | None = None) -> None:
        self._config, self._environment = config, environment or {}
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._closed = False
        first = ScoringProcess(config, self._environment)
        try:
            self.style = first.ready()
        except BaseException:
            first.kill()
            raise
        count = 1 if self.style in WHOLE_STEP else config.num_workers or min(8, max(1, (os.cpu_count() or 1) // 2))
        self._processes = [first, *(ScoringProcess(config, self._environment) for _ in range(count - 1))]
        for index in range(count):
            threading.Thread(target=self._serve, args=[index], daemon=True).start()

    def submit(self, attempt: Attempt) -> Future[Outcome]:
        """Scoring starts now; with a batch function, at `collect`."""
        future: Future[Outcome] = Future()
        if self.style not in WHOLE_STEP:
            self._tasks.put([(attempt, future)])
        return future

    def collect(
        self, submitted: Sequence[tuple[Attempt, Future[Outcome]]], while_waiting: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        """The outcomes, in this order, under the policies. One without a score is left out of training."""
        if submitted and self.style in WHOLE_STEP:
            self._tasks.put(list(submitted))
        outcomes = []
        for attempt, future in submitted:
            while not future.done():
                while_waiting()
                with contextlib.suppress(TimeoutError):
                    future.exception(0.2)
            if future.result().failure:
                while_waiting()  # a SIGTERM to every process also ends the reward's children, which is not its fault
            outcomes.append(self.under_policy(attempt, future.result()))
        failed = [(attempt, found) for (attempt, _), found in zip(submitted, outcomes, strict=True) if found.failure]
        if failed:
            attempt, first = failed[0]
            message = "The reward failed for %d of %d responses, first on %s: %s"
            log.warning(message, len(failed), len(outcomes), attempt.origin, first.detail)
        return outcomes

    def close(self) -> None:
        self._closed = True
        for process in self._processes:
            self._tasks.put(None)
            process.kill()

    def under_policy(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        if outcome.failure is None:
            return outcome
        if outcome.failure == "fatal":
            raise RunError(f"The reward function failed: {outcome.detail}.")
        policy = getattr(self._config, f"on_{outcome.failure}")
        if policy == "stop":
            raise RunError(
                f"The reward function failed on {attempt.origin}: {outcome.detail}\n"
                f"To go on after this, set reward.on_{outcome.failure} to skip or zero."
            )
        return replace(outcome, score=0.0) if policy == "zero" else outcome

    def _serve(self, index: int) -> None:
        while (task := self._tasks.get()) is not None and not self._closed:
            with contextlib.suppress(queue.Empty):
                while self.style == "concurrent" and len(task) < COROUTINES_PER_PROCESS and not self._closed:
                    task += self._tasks.get_nowait() or []
            if task := [(attempt, future) for attempt, future in task if future.set_running_or_notify_cancel()]:
                self._run(index, task)

    def _run(self, index: int, task: Task) -> None:
        try:
            if not self._processes[index].alive:
                self._processes[index] = ScoringProcess(self._config, self._environment)
            outcomes = self._processes[index].score([attempt for attempt, _ in task])
        except Exception as error:
            outcomes = [Outcome(failure="fatal", detail=str(error))] * len(task)
        for (_, future), outcome in zip(task, outcomes, strict=True):
            future.set_result(outcome)
