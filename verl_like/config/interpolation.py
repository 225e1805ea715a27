"""`${...}` in values, with OmegaConf's resolvers and with those that Hydra adds."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from importlib.metadata import version
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_like.config.keys import Dialect, covers
from verl_like.config.tree import flatten, nest
from verl_like.errors import InputError

# What `${hydra:KEY}` gives, unless a setting `hydra.KEY` says otherwise.
HYDRA_DEFAULTS: dict[str, Any] = {
    "hydra.mode": "RUN",
    "hydra.run.dir": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "hydra.sweep.dir": "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "hydra.sweep.subdir": "${hydra.job.num}",
    "hydra.job.name": "main_ppo",
    "hydra.job.num": 0,
    "hydra.job.id": "${hydra.job.num}",
    "hydra.job.config_name": "ppo_trainer",
    "hydra.job.override_dirname": "",
    "hydra.overrides.task": [],
    "hydra.runtime.output_dir": "${verl_like.absolute:${hydra.run.dir}}",
}
# Unset here. In verl it has this default, to which other settings refer.
DEFAULT_FOLDER = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"


def is_interpolated(key: str, value: Any) -> bool:
    return "${" in str(value) and not _is_template(key)


def interpolate(
    keys: Iterable[str], given: Mapping[str, Any], defaults: Mapping[str, Any], dialect: Dialect
) -> dict[str, Any]:
    """The values of these `keys` of `given`. They may refer to any given key and any default, in any spelling."""
    _register_resolvers()
    tree = OmegaConf.create(nest(_referable(given, defaults, dialect)), flags={"allow_objects": True})
    values = {}
    for key in keys:
        try:
            value = OmegaConf.select(tree, key, throw_on_missing=True)
            values[key] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            raise InputError(f"{key}={given[key]}: {str(error).splitlines()[0].rstrip('.')}.") from None
    return values


def _referable(given: Mapping[str, Any], defaults: Mapping[str, Any], dialect: Dialect) -> dict[str, Any]:
    values = HYDRA_DEFAULTS | {"hydra.runtime.cwd": os.getcwd(), "hydra.runtime.version": version("hydra-core")}
    values |= {key: value for key, value in defaults.items() if not is_interpolated(key, value)}
    values |= {dialect.canonical(key): value for key, value in given.items() if not is_interpolated(key, value)}
    if not values.get("trainer.default_local_dir"):
        values["trainer.default_local_dir"] = DEFAULT_FOLDER
    for old, ours in dialect.spellings.items():
        ours = dialect.canonical(ours)
        for key in [key for key in values if covers(ours, key)]:
            values.setdefault(old + key.removeprefix(ours), values[key])
    for key, value in given.items():
        values.pop(key, None)  # it moves to the end, where it wins over a group of the same name
        values[key] = _prepared(key, value)
    return {key: value for key, value in values.items() if not _is_template(key)}


def _prepared(key: str, value: Any) -> Any:
    """Hydra's own resolver needs a running Hydra, so `${hydra:KEY}` becomes a plain reference."""
    if not is_interpolated(key, value):
        return value
    if isinstance(value, list | tuple):
        return [_prepared(key, item) for item in value]
    if isinstance(value, Mapping):
        return nest({name: _prepared(key, item) for name, item in flatten(value)})
    try:
        OmegaConf.create({"value": value})
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{key}={value}: {reason}. Write \\${{ for a ${{ that is only text.") from None
    return re.sub(r"(?<!\\)\$\{\s*hydra\s*:\s*", "${hydra.", value)


def _is_template(key: str) -> bool:
    return key.endswith("chat_template")


def _register_resolvers() -> None:
    """If the caller is a Hydra application, it has the first two already."""
    resolvers: dict[str, Any] = {
        "now": lambda pattern: datetime.now().strftime(pattern),
        "python_version": _python_version,
        "verl_like.absolute": lambda path: os.path.abspath(str(path)),
    }
    for name, resolver in resolvers.items():
        if not OmegaConf.has_resolver(name):
            OmegaConf.register_new_resolver(name, resolver, use_cache=name == "now")


def _python_version(level: str = "minor") -> str:
    parts = ["major", "minor", "micro"].index(level) + 1
    return ".".join(map(str, sys.version_info[:parts]))
