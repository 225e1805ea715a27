"""Children that are started and stopped as a user's tool or reward would do it."""

import contextlib
import multiprocessing
import signal
import subprocess
import time

SECONDS = 5
STOPPED = {"terminated": -signal.SIGTERM, "interrupted": -signal.SIGINT, "forked": -signal.SIGTERM}


def stop_children():
    """The exit status of each kind of child. It is None for one that went on."""
    return {
        "terminated": _stop_program(signal.SIGTERM),
        "interrupted": _stop_program(signal.SIGINT),
        "forked": _stop_fork(),
    }


def _stop_program(number):
    with subprocess.Popen(["sleep", "60"]) as child:
        child.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(SECONDS)
        status = child.returncode
        child.kill()
    return status


def _stop_fork():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start()
    child.terminate()
    child.join(SECONDS)
    status = child.exitcode
    child.kill()
    return status
