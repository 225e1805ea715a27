"""Scoring in several processes while generation goes on, and the policy for what fails."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from verl_like.config.reward import RewardConfig
from verl_like.errors import RunError
from verl_like.rewards.dispatcher import Dispatcher, Submission
from verl_like.rewards.outcome import Attempt, Outcome, TrainerState
from verl_like.rewards.signature import BATCHED

log = logging.getLogger(__name__)
WAIT_SECONDS = 0.2


@dataclass(frozen=True)
class _Unsent:
    attempt: Attempt
    order: tuple[int, ...]


class RewardPool:
    """Checks the reward file when it is built. Its methods may be called from any thread.

    A future never raises: a failure is in its outcome. It can be cancelled until its call starts.
    """

    def __init__(self, config: RewardConfig, environment: dict[str, str] | None = None) -> None:
        self._config = config
        self._dispatcher = Dispatcher(config, environment or {})
        self.needs = self._dispatcher.needs
        self.style = self.needs.style
        self.batched = self.style in BATCHED
        self.trainer_state = TrainerState()  # the trainer keeps it up to date
        self._unsent: dict[Future[Outcome], _Unsent] = {}
        self._lock = threading.Lock()

    def submit(self, attempt: Attempt, order: tuple[int, ...] = ()) -> Future[Outcome]:
        """Scoring starts now. With a batched function it starts at `flush`, and `order` is the place in the batch."""
        future: Future[Outcome] = Future()
        if self.batched:
            with self._lock:
                self._unsent[future] = _Unsent(attempt, order)
        else:
            self._dispatcher.put([Submission(attempt, future)], self.trainer_state)
        return future

    def flush(self, futures: Iterable[Future[Outcome]] | None = None) -> None:
        """Send what a batched function has not been given yet as one batch, without waiting for it.

        With `futures`, the batch has only those, in that order.
        """
        with self._lock:
            if futures is None:
                futures = sorted(self._unsent, key=lambda future: self._unsent[future].order)
            batch = []
            for future in futures:
                if future in self._unsent:
                    batch.append(Submission(self._unsent.pop(future).attempt, future))
            for future in [future for future in self._unsent if future.cancelled()]:
                batch.append(Submission(self._unsent.pop(future).attempt, future))  # the dispatcher drops it
        if batch:
            self._dispatcher.put(batch, self.trainer_state)

    def collect(
        self, submitted: Sequence[tuple[Attempt, Future[Outcome]]], while_waiting: Callable[[], None] = lambda: None
    ) -> list[Outcome]:
        """The outcomes, in this order, under the policies. One without a score is left out of training."""
        self.flush(future for _, future in submitted)
        outcomes = []
        failures = []
        for attempt, future in submitted:
            while not future.done():
                while_waiting()
                with contextlib.suppress(TimeoutError):
                    future.result(WAIT_SECONDS)
            outcome = future.result()
            if outcome.failure:
                while_waiting()  # a SIGTERM to every process also ends the reward's children, which is not its fault
                failures.append(f"{attempt.origin}: {outcome.detail}")
            outcomes.append(self.under_policy(attempt, outcome))
        if failures:
            message = "The reward failed for %d of %d responses, first on %s"
            log.warning(message, len(failures), len(outcomes), failures[0])
        return outcomes

    def under_policy(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """Raises if the outcome is a failure that stops the run."""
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

    def close(self) -> None:
        """Kill the processes. Every future that is still open gets a fatal outcome."""
        self._dispatcher.close()
        self.flush()
