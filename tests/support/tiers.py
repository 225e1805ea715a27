"""Pytest hooks that mark the quick tier: `scripts/test.sh -m quick`."""

import inspect
import re

import pytest

SLOW_MARKS = {"slow", "gpu"}
SLOW_FIXTURES = {"cluster", "needs_vllm"}
STARTS_A_COMMAND = re.compile(r"\b(subprocess|Command)\b")
LONG = ()


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: needs no Ray, command or vLLM; run with -m quick")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if is_quick(item):
            item.add_marker(pytest.mark.quick)


def is_quick(item):
    if SLOW_MARKS.intersection(mark.name for mark in item.iter_markers()):
        return False
    if SLOW_FIXTURES.intersection(item.fixturenames):
        return False
    if STARTS_A_COMMAND.search(inspect.getsource(item.function)):
        return False
    return not any(name in item.nodeid for name in LONG)
