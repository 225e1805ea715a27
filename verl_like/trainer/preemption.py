"""SIGTERM: finish what cannot be dropped, save, and be gone by a deadline."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

EXIT_STATUS = 128 + signal.SIGTERM


class Preemption:
    """Outside `deferred` there is nothing to save, and the signal ends the run at once."""

    def __init__(self, deadline_seconds: float) -> None:
        self.requested = False
        self._deferred = False
        self._deadline = threading.Timer(deadline_seconds, self._give_up)
        self._deadline.daemon = True

    def __enter__(self) -> Self:
        self._previous = signal.signal(signal.SIGTERM, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # a job inherits its cluster's mask
        return self

    def __exit__(self, *exception: object) -> None:
        self._deadline.cancel()
        signal.signal(signal.SIGTERM, self._previous)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False

    def _handle(self, *signal_and_frame: Any) -> None:
        if not self.requested:
            self.requested = True
            self._deadline.start()
            if not self._deferred:
                raise SystemExit(EXIT_STATUS)

    def _give_up(self) -> None:
        os.write(
            2, b"Error: trainer.sigterm_deadline passed before the run had saved. Earlier checkpoints are whole.\n"
        )
        os._exit(EXIT_STATUS)
