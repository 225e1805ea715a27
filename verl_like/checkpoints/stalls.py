"""Waiting for the driver's own work on a disk that may hang. The controller's watchdog sees only the ranks."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from verl_like.errors import RunError
from verl_like.sharded.disk_progress import Tick


def run_unless_stalled(work: Callable[[Tick], None], what: str, stall_seconds: float) -> None:
    """Run `work(tick)`, and give up on it if it does not tick for `stall_seconds`."""
    progressed = threading.Event()
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work(progressed.set)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)
        progressed.set()

    threading.Thread(target=run, daemon=True).start()  # a daemon, so that the process can exit while it hangs
    while not outcome.done():
        if not progressed.wait(stall_seconds):
            raise RunError(f"Stalled in {what}: no progress for {stall_seconds:g} s (trainer.stall_timeout).")
        progressed.clear()
    outcome.result()
