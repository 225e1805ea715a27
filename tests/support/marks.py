"""Which cases of a sweep run in CI."""

import pytest


def slow_except(cases, *chosen):
    """The others are slow."""
    return [case if case in chosen else pytest.param(case, marks=pytest.mark.slow) for case in cases]
