"""Scoring in several processes while generation goes on, and the policy for what fails."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace

from verl_like.config.reward import RewardConfig
from verl_like.errors import RunError
from verl_like.rewards.dispatcher import Dispatcher, Submission
from verl_like.rewards.outcome import Attempt, Outcome, TrainerState
from verl_like.rewards.resources import Resources
from verl_like.rewards.signature import BATCHED


class RewardPool:
    """Checks the reward file when it is built. Its methods may be called from any thread.

    A future never raises: a failure is in its outcome. It can be cancelled until its call starts.
    """

    def __init__(
        self, config: RewardConfig, environment: dict[str, str] | None = None, resources: Resources | None = None
    ) -> None:
        self._config = config
        self._dispatcher = Dispatcher(config, resources or Resources(), environment or {})
        self.needs = self._dispatcher.needs
        self.style = self.needs.style
        self.batched = self.style in BATCHED
        self.trainer_state = TrainerState()  # the trainer keeps it up to date
        self._unsent: dict[Future[Outcome], Attempt] = {}
        self._lock = threading.Lock()

    def submit(self, attempt: Attempt) -> Future[Outcome]:
        """Scoring starts now. With a batched function it starts at `flush`."""
        future: Future[Outcome] = Future()
        if self.batched:
            with self._lock:
                self._unsent[future] = attempt
        else:
            self._dispatcher.put([Submission(attempt, future)], self.trainer_state)
        return future

    def flush(self, futures: Iterable[Future[Outcome]]) -> None:
        """Give a batched function those of `futures` that it has not had yet, as one batch. It does not wait."""
        with self._lock:
            cancelled = [future for future in self._unsent if future.cancelled()]  # the dispatcher drops them
            batch = []
            for future in (*futures, *cancelled):
                if future in self._unsent:
                    batch.append(Submission(self._unsent.pop(future), future))
        if batch:
            self._dispatcher.put(batch, self.trainer_state)

    def under_policy(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """Raises if the outcome is a failure that stops the run. One without a score is left out of training."""
        if outcome.failure is None:
            return outcome
        if outcome.failure == "fatal":
            raise RunError(f"The reward function failed: {outcome.detail}.")
        policy = getattr(self._config, f"on_{outcome.failure}")
        if policy == "stop":
            others = "skip" if outcome.failure == "outage" else "skip or zero"
            raise RunError(
                f"The reward function failed on {attempt.origin}: {outcome.detail}\n"
                f"To go on after this, set reward.on_{outcome.failure} to {others}."
            )
        return replace(outcome, score=0.0) if policy == "zero" else outcome

    def close(self) -> None:
        """Kill the processes. Every future that is still open gets a fatal outcome."""
        self._dispatcher.close()
        self.flush(list(self._unsent))
