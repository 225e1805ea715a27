"""Loading users' code: Python files, importable modules, and functions that were given to `verl_like.train`."""

import difflib
import importlib
import os
import pickle
import sys
import traceback
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from verl_like import compat
from verl_like.errors import InputError, excerpt

GIVEN_PREFIX = "python://"


class GivenCode(str):
    """A setting's value that stands for functions in the caller's memory, such as `python://reward`.

    It takes them along wherever the settings are pickled to. Files and trackers get only the text, because a closure
    may hold secrets.
    """

    pickled: bytes  # a dict of the functions by their names
    call_id: str  # kept workers must not hand one call's copies, with their state, to the next


def load_object(path: str, name: str, key: str) -> Any:
    """`name` from a file, or from `pkg://a.module`. `key` is the setting that gave the path."""
    module = load_module(path, key)
    if hasattr(module, name):
        return getattr(module, name)
    callables = [other for other, value in vars(module).items() if callable(value) and not other.startswith("__")]
    nearest = difflib.get_close_matches(name, callables, n=1, cutoff=0)
    hint = f" It has {nearest[0]}." if nearest else ""
    raise InputError(f"{key}: {path} does not define {name}.{hint}")


def load_named(reference: str, key: str) -> Any:
    """From `FILE.py:NAME`, or from `a.module.NAME`, which is also looked for from the current folder."""
    path, _, name = reference.rpartition(":")
    if isinstance(reference, GivenCode):
        path = reference
    elif not path:
        module, _, name = reference.rpartition(".")
        path = f"pkg://{module}"
    return load_object(path, name, key)


def load_module(path: str, key: str) -> ModuleType:
    compat.install()
    try:
        return _load(path, key)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(path).name in frame.filename]
        line = f", line {frames[-1].lineno}" if frames else ""
        reason = f"{type(error).__name__}: {excerpt(str(error), 1000)}"
        raise InputError(f"{key}: {path}{line} cannot be loaded: {reason}") from None


def _load(path: str, key: str) -> ModuleType:
    if isinstance(path, GivenCode):
        return _unpickled(path.pickled, path.call_id)
    if path.startswith(GIVEN_PREFIX):
        raise InputError(
            f"{key}={path} was a function given to verl_like.train, and checkpoints hold no code. Give it again, "
            "from Python or as a file."
        )
    if path.startswith("pkg://"):
        _add_to_import_path(os.getcwd())
        return importlib.import_module(path.removeprefix("pkg://").replace("/", "."))
    file = Path(path.removeprefix("file://")).expanduser().resolve()
    if not file.is_file():
        raise InputError(f"{key}: {file} does not exist.")
    if file.suffix != ".py":
        raise ImportError("it is not a .py file")
    return _run_file(file, file.read_bytes())


@lru_cache(maxsize=8)
def _unpickled(pickled: bytes, call_id: str) -> ModuleType:
    module = ModuleType(f"given_{call_id}")
    vars(module).update(pickle.loads(pickled))
    return module


@cache
def _run_file(file: Path, source: bytes) -> ModuleType:
    """Once for each version of the file: a process may outlive a run, and the user edits it before the next."""
    module = ModuleType(f"user_{file.stem}_{len(sys.modules)}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    _add_to_import_path(str(file.parent))  # so that it can import the files beside it
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def _add_to_import_path(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
