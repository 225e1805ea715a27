"""The console: a table for a person at a terminal, or one line of all metrics for a file or a pipe."""

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from verl_like.tracking import table
from verl_like.tracking.pace import Pace
from verl_like.tracking.status_line import StatusLine
from verl_like.tracking.summary import Summary
from verl_like.tracking.timings import Activity
from verl_like.tracking.tracker import Ending, Generation, Metrics, Tracker

log = logging.getLogger(__name__)

ROWS_PER_HEADER = 25
STEPS_BETWEEN_SAMPLES = 10  # at least so many, and at least so long
SECONDS_BETWEEN_SAMPLES = 30
_ENDS_A_LINE_OR_ENTRY = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029:]| - ")


class Console(Tracker):
    """Prints `step:N - name:value - ...`, as verl does. Live progress goes to stderr, if that is a terminal."""

    def __init__(self, first_step: int, total_steps: int, metrics_file: Path | None = None) -> None:
        self._pace = Pace(first_step, total_steps)
        self._summary = Summary(first_step, total_steps, metrics_file)
        self._status = StatusLine(sys.stderr, self._pace.status)
        self._status.start()

    def log(self, step: int, metrics: Metrics) -> None:
        self._pace.note_step(step, metrics.get("timing_s/step"))
        self._summary.add(step, metrics)
        self._print_step(step, metrics)

    def log_generations(self, step: int, generations: Sequence[Generation]) -> None:
        for number, generation in enumerate(generations, 1):
            self._print_sample(f"Validation sample {number} of {len(generations)}, at step {step}:", generation)

    def show_activity(self, activity: Activity) -> None:
        self._pace.note_activity(activity)

    def summarise(self, ending: Ending) -> None:
        self._status.stop()
        log.info("\n%s", self._summary.text(ending))

    def close(self, failed: bool) -> None:
        self._status.stop()
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and turn a finished run's status into 120
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())

    def _print_step(self, step: int, metrics: Metrics) -> None:
        entries = [f"{_ENDS_A_LINE_OR_ENTRY.sub('_', name)}:{value:.8g}" for name, value in metrics.items()]
        self._print(" - ".join([f"step:{step}", *entries]))

    def _print_sample(self, title: str, sample: Generation) -> None:
        self._print(f"\n{title}\n{sample.shown()}\n")

    def _print(self, text: str) -> None:
        encoding = sys.stdout.encoding or "utf-8"
        with self._status.erased():
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


class TableConsole(Console):
    """Prints one short row for each step, and now and then a sample."""

    def __init__(self, first_step: int, total_steps: int, metrics_file: Path | None = None) -> None:
        super().__init__(first_step, total_steps, metrics_file)
        self._rows_under_header = 0
        self._next_sample_step = 0
        self._next_sample_time = 0.0

    def offer_sample(self, step: int, sample: Generation) -> None:
        if step >= self._next_sample_step and time.monotonic() >= self._next_sample_time:
            self._next_sample_step = step + STEPS_BETWEEN_SAMPLES
            self._next_sample_time = time.monotonic() + SECONDS_BETWEEN_SAMPLES
            self._print_sample(f"A sample of step {step}:", sample)

    def _print_step(self, step: int, metrics: Metrics) -> None:
        if self._rows_under_header % ROWS_PER_HEADER == 0:
            self._print(table.header(metrics))
        self._rows_under_header += 1
        self._print(table.row(step, metrics, self._pace.seconds_left()))

    def _print_sample(self, title: str, sample: Generation) -> None:
        super()._print_sample(title, sample)
        self._rows_under_header = 0
