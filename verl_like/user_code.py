"""Loading users' Python files."""

import difflib
import importlib
import importlib.util
import os
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from verl_like import compat
from verl_like.errors import InputError


def load_object(path: str, name: str, key: str) -> Any:
    """`name` from a file, or from `pkg://a.module`. `key` is the setting that gave the path."""
    module = load_module(path, key)
    if not hasattr(module, name):
        defined = [found for found, value in vars(module).items() if callable(value) and not found.startswith("__")]
        nearest = difflib.get_close_matches(name, defined, 1, 0)
        raise InputError(f"{key}: {path} does not define {name}." + (f" It has {nearest[0]}." if nearest else ""))
    return getattr(module, name)


def load_named(reference: str, key: str) -> Any:
    """From `FILE.py:NAME`, or from `a.module.NAME`, which is also looked for from the current folder."""
    path, _, name = reference.rpartition(":")
    if not path:
        module, _, name = reference.rpartition(".")
        path = f"pkg://{module}"
    return load_object(path, name, key)


def load_module(path: str, key: str) -> ModuleType:
    compat.install()
    try:
        if path.startswith("pkg://"):
            if os.getcwd() not in sys.path:
                sys.path.append(os.getcwd())
            return importlib.import_module(path.removeprefix("pkg://").replace("/", "."))
        file = Path(path.removeprefix("file://")).expanduser().resolve()
        if not file.is_file():
            raise InputError(f"{key}: {file} does not exist.")
        return _run_file(file)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(path).name in frame.filename]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise InputError(f"{key}: {path}{line} cannot be loaded: {type(error).__name__}: {error}") from None


@cache
def _run_file(file: Path) -> ModuleType:
    """Its folder joins the import path, so that it can import the files beside it."""
    name = f"user_{file.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a .py file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))
    spec.loader.exec_module(module)
    return module
