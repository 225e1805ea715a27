"""Errors that commands show as one message, without a traceback, and how they quote other people's text."""

import re
import traceback
from pathlib import Path

# Control characters but tab and newline, changes of writing direction, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PACKAGE = Path(__file__).parent
_MESSAGE_CHARACTERS = 1000
_TRACEBACK_CHARACTERS = 4000


class RunError(Exception):
    """The run cannot go on, and the message says all that is known."""


class InputError(RunError):
    """A setting, a file or a row is wrong. The message names it."""


class WorkerError(RunError):
    """A worker died, raised or stalled. Rebuilding the workers may help."""


class OutOfMemory(RunError):
    """A device ran out of memory. It would do so again after a restart."""


class Abandoned(Exception):
    """Work was dropped half-way because the run was asked to stop."""


def printable(text: object) -> str:
    """The text, with the characters that a terminal would obey written out as escapes."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def excerpt(text: str, limit: int) -> str:
    """Printable text that keeps about `limit` characters, from the start and the end of `text`."""
    if len(text) <= limit:
        return printable(text)
    half = limit // 2
    return printable(f"{text[:half]} [... {len(text) - 2 * half:,} characters left out ...] {text[-half:]}")


def summary(error: BaseException, limit: int = 200) -> str:
    """An exception of other people's code, on one short line."""
    message = " ".join(str(error).split())
    return printable(f"{type(error).__name__}: {message[:limit]}")


def users_traceback(error: BaseException) -> str:
    """The traceback of an exception in a user's code, with its causes: printable, and of bounded length."""
    described = traceback.TracebackException.from_exception(error)
    while described.stack and _leads_to_users_code(described.stack[0]):
        del described.stack[0]
    parts = [excerpt(part, _MESSAGE_CHARACTERS) for part in described.format()]
    return excerpt("".join(parts).rstrip(), _TRACEBACK_CHARACTERS)


def _leads_to_users_code(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    return _PACKAGE in path.parents or path.parent.name == "asyncio"
