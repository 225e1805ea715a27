"""What single kinds of verl's launches need to run on tiny models, beyond what tests/test_verl_launches.py changes.

A launch's kind is the first word of its name: `judge.py` serves `judge_colocated.txt`. Such a module may define

- `changes(config, folder, cleanups)`, which returns further overrides. They come last. `config` has the launch's own
  settings, and `cleanups` is an ExitStack that lasts until the run has ended.
- `check(steps)`, which asserts what the run must show.
"""

import importlib
import importlib.util


def kind_of(launch):
    """None if the launch needs nothing special."""
    name = f"{__name__}.{launch.partition('_')[0]}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None
