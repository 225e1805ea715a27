"""The YAML files that list tools, interactions and agent loops."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_like.errors import InputError, summary


def entries(path: str | None, key: str, section: str | None, required: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each entry of the list under `section`, with its place for messages."""
    if path is None:
        return
    file = Path(path).expanduser()
    try:
        tree: Any = OmegaConf.to_container(OmegaConf.create(file.read_text("utf-8-sig")), resolve=True)
    except (OSError, ValueError, AssertionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{key}: {file} cannot be read: {' '.join(str(error).split())}") from None
    listed = tree.get(section) if isinstance(tree, dict) else tree
    if not isinstance(listed, list) or not listed:
        where = f" under `{section}`" if section else ""
        raise InputError(f"{key}: {file} must hold a list{where}.")
    for number, entry in enumerate(listed, 1):
        place = f"{key}: {file}, entry {number}"
        if not isinstance(entry, dict) or not isinstance(entry.get(required), str):
            raise InputError(f"{place} has no `{required}`.")
        yield place, entry


@contextmanager
def building(place: str) -> Iterator[None]:
    """Around users' code that runs at the start."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{place} cannot be built: {summary(error, 1000)}") from None
