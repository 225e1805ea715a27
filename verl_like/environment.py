"""Environment variables that hold for a while, because the process may be a notebook's and not ours."""

import contextlib
import os
from collections.abc import Iterator, Mapping

# Libraries read these when they are imported, here and in every process that a run starts.
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


@contextlib.contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def quiet_libraries() -> contextlib.AbstractContextManager[None]:
    """What the user has set stays."""
    return variables_set({name: value for name, value in QUIET.items() if name not in os.environ})
