"""Waiting for what another thread or process does."""

import time


def wait_until(condition, explanation=str, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explanation()
        time.sleep(0.05)
