"""Pytest hooks that mark the quick tier: `scripts/test.sh -m quick`."""

import inspect
import re

import pytest

SLOW_MARKS = {"slow", "gpu"}
SLOW_FIXTURES = {"cluster", "needs_vllm"}
STARTS_A_COMMAND = re.compile(r"\b(subprocess|Command)\b")
LONG = {
    "test_a_batch_that_outgrows_the_cache_is_slowed_and_not_cut",
    "test_a_mirror_serves_what_is_needed_and_the_cache_then_serves_it_offline",
    "test_a_spinning_scorer_is_killed_and_replaced_and_queueing_does_not_count",
    "test_bad_data_is_named_before_a_lack_of_devices",
    "test_curves_come_from_files_and_from_console_output",
    "test_draws_do_not_depend_on_batching_or_on_the_cache",
    "test_each_policy_for_a_missing_score",
    "test_rows_are_not_held_as_python_objects",
    "test_the_benchmarks_stubs_fit_the_workers",
    "test_the_ranks_that_started_early_train",
}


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
    return item.originalname not in LONG
