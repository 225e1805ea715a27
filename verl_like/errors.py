"""Errors that commands show as one message, without a traceback."""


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


def summary(error: BaseException) -> str:
    """An exception of other people's code, on one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
