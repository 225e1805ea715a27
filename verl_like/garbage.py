"""Keeping the garbage collector away from imports."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected_imports() -> Iterator[None]:
    """The objects of torch and transformers stay for good, and walking them adds a second to their import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
