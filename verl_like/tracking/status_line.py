"""A terminal's last line, which is drawn again and again while the rest scrolls past it."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import TextIO

REDRAW_SECONDS = 0.25
ASSUMED_COLUMNS = 80


class StatusLine:
    """Needs only the carriage return, so it works on any terminal. On a file or a pipe it writes nothing."""

    def __init__(self, stream: TextIO, text: Callable[[], str]) -> None:
        self._stream = stream
        self._text = text
        self._drawn_columns = 0
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._handlers: list[logging.Handler] = []

    def start(self) -> None:
        if not self._stream.isatty():
            return
        self._handlers = [*logging.getLogger("verl_like").handlers, *logging.getLogger().handlers]
        for handler in self._handlers:
            handler.addFilter(self._make_room_for)
        threading.Thread(target=self._keep_drawing, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        for handler in self._handlers:
            handler.removeFilter(self._make_room_for)
        self._erase()

    @contextlib.contextmanager
    def erased(self) -> Iterator[None]:
        """For printing other lines."""
        with self._lock:
            self._erase()
            yield

    def _make_room_for(self, record: logging.LogRecord) -> bool:
        self._erase()
        return True

    def _keep_drawing(self) -> None:
        while not self._stopped.wait(REDRAW_SECONDS):
            with self._lock, contextlib.suppress(OSError, ValueError):  # the terminal may have been closed
                if not self._stopped.is_set():
                    self._draw()

    def _draw(self) -> None:
        descriptor = self._stream.fileno()
        columns = os.get_terminal_size(descriptor).columns or ASSUMED_COLUMNS
        line = self._text().ljust(self._drawn_columns)[: columns - 1]  # a line that wraps could not be erased
        self._drawn_columns = len(line)
        self._write(f"\r{line}")

    def _erase(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            if self._drawn_columns:
                self._write(f"\r{' ' * self._drawn_columns}\r")
                self._drawn_columns = 0

    def _write(self, text: str) -> None:
        """Past the stream object, which wandb wraps in order to upload all that is written to it."""
        os.write(self._stream.fileno(), text.encode())
