"""What the run is doing, and how long it will still take."""

import time
from collections import deque
from statistics import fmean

from verl_like.tracking.text import duration, one_line
from verl_like.tracking.timings import Activity

RECENT_STEPS = 50  # responses grow longer in the course of a run, so early steps say little
BAR_COLUMNS = 16
PHASE_NAMES = {
    "update_weights": "syncing weights",
    "gen": "generating",
    "reward": "scoring",
    "old_log_prob": "old log-probs",
    "ref": "reference log-probs",
    "teacher": "asking the teacher",
    "values": "values",
    "adv": "advantages",
    "update_critic": "updating the critic",
    "update_actor": "updating the actor",
    "save_checkpoint": "saving",
    "testing": "validating",
}


class Pace:
    def __init__(self, first_step: int, total_steps: int) -> None:
        self._done_steps = first_step
        self._total_steps = total_steps
        self._step_seconds: deque[float] = deque(maxlen=RECENT_STEPS)
        self._mean_step_seconds: float | None = None
        self._step_began = time.monotonic()
        self._phase_began = time.monotonic()
        self._activity: Activity | None = None

    def note_step(self, step: int, seconds: float | None) -> None:
        """`seconds` is None for the validation before the first step."""
        self._done_steps = step
        self._step_began = time.monotonic()
        if seconds is not None:
            self._step_seconds.append(seconds)
            self._mean_step_seconds = fmean(self._step_seconds)

    def note_activity(self, activity: Activity) -> None:
        if self._activity is None or activity.phase != self._activity.phase:
            self._phase_began = time.monotonic()
        self._activity = activity

    def seconds_left(self) -> float | None:
        if self._mean_step_seconds is None:
            return None
        spent_on_this_step = min(time.monotonic() - self._step_began, self._mean_step_seconds)
        steps_left = self._total_steps - self._done_steps
        return max(0.0, steps_left * self._mean_step_seconds - spent_on_this_step)

    def status(self) -> str:
        """Such as `step 3/30  generating [########........] 64/128  12s  4m10s left`."""
        activity = self._activity
        phase_time = duration(time.monotonic() - self._phase_began)
        if activity is None:
            return f"starting the workers  {phase_time}"
        parts = []
        if self._done_steps < self._total_steps:
            parts.append(f"step {self._done_steps + 1}/{self._total_steps}")
        parts.append(PHASE_NAMES.get(activity.phase, one_line(activity.phase)) + _bar(activity))
        parts.append(phase_time)
        seconds_left = self.seconds_left()
        if seconds_left:
            parts.append(f"{duration(seconds_left)} left")
        return "  ".join(parts)


def _bar(activity: Activity) -> str:
    if not activity.total:
        return ""
    filled = BAR_COLUMNS * min(activity.done, activity.total) // activity.total
    return f" [{'#' * filled:.<{BAR_COLUMNS}}] {activity.done}/{activity.total}"
