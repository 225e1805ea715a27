"""SIGTERM: finish what cannot be dropped, save, and be gone by a deadline."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

EXIT_STATUS = 128 + signal.SIGTERM
MISSED_DEADLINE = b"Error: trainer.sigterm_deadline passed before the run had saved. Earlier checkpoints are whole.\n"


class Preempted(BaseException):
    """SIGTERM ended the run. Like `KeyboardInterrupt`, it passes `except Exception`, so a loop over runs ends too."""


class Preemption:
    """Outside `deferred` there is nothing to save, and the signal raises `Preempted` at once.

    Python gives signals only to the main thread. In any other, this does nothing.
    """

    def __init__(self, deadline_seconds: float | None) -> None:
        """The process exits `deadline_seconds` after the signal, saved or not. With None it never does."""
        self.requested = False
        self._deferred = False
        self._deadline_seconds = deadline_seconds
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, self._handle)
            self._cleanup.callback(signal.signal, signal.SIGTERM, previous_handler or signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # a job inherits its cluster's mask
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False

    def _handle(self, *signal_and_frame: Any) -> None:
        if self.requested:
            return
        self.requested = True
        if self._deadline_seconds is not None:
            timer = threading.Timer(self._deadline_seconds, _give_up)
            timer.daemon = True
            timer.start()
            self._cleanup.callback(timer.cancel)
        if not self._deferred:
            raise Preempted("SIGTERM came while there was nothing to save.")


def _give_up() -> None:
    os.write(2, MISSED_DEADLINE)
    os._exit(EXIT_STATUS)
