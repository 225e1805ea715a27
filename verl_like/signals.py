"""Stop signals in the processes that work for the driver, and in whatever they start."""

import ctypes
import os
import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def leave_stopping_to_driver() -> None:
    """Make this process outlive a stop signal, so that the driver can still save.

    A child inherits a signal that is ignored or blocked, and could then not be terminated. So the signals get a
    handler that does nothing, and are unblocked in this thread and in the threads that it starts.
    """
    libc = ctypes.CDLL(None)
    for number in STOP_SIGNALS:
        # `getpid` is the handler that does nothing. Python's own can be set only in the main thread.
        libc.signal(int(number), libc.getpid)
    _unblock()
    # A fork keeps the handlers. A signal that comes before they are reset has to wait.
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore_defaults)


def _block() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _restore_defaults() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _unblock()
