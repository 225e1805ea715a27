"""Hydra's flags and overrides, and the settings that they make."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_like import __version__
from verl_like.commands.config_files import ConfigFiles
from verl_like.commands.overrides import Override
from verl_like.config.interpolation import interpolate
from verl_like.config.keys import Dialect, covers
from verl_like.config.secrets import Secrets
from verl_like.config.tree import flatten
from verl_like.errors import InputError

INSPECTS_HYDRA = ("--info", "-i", "--hydra-help", "--shell-completion", "-sc", "--experimental-rerun")
ENVIRONMENT = "hydra.job.env_set."


@dataclass(frozen=True)
class CommandLine:
    overrides: tuple[Override, ...]
    files: ConfigFiles | None
    dialect: Dialect
    multirun: bool
    shown_group: str | None  # with `--cfg`, the part of the settings to print; "" is all of them

    @classmethod
    def parse(cls, arguments: Sequence[str], usage: str | None, dialect: Dialect) -> "CommandLine":
        arguments = [argument.strip() for argument in arguments if argument.strip()]
        if "-h" in arguments or "--help" in arguments:
            print(usage)
            sys.exit(0)
        for argument in arguments:
            if argument.partition("=")[0] in INSPECTS_HYDRA:
                raise InputError(f"{argument} is not supported. `--cfg job` prints the settings.")
        options, pairs = _parser(usage).parse_known_args(arguments)
        if options.cfg == "hydra":
            raise InputError("--cfg hydra is not supported. `--cfg job` prints the settings.")
        if options.run and options.multirun:
            raise InputError("Give only one of --run and --multirun.")
        folders = [
            Path(folder).expanduser().resolve() for folder in (options.config_path, options.config_dir) if folder
        ]
        files = None
        if folders or options.config_name:
            files = ConfigFiles(tuple(folders) or (Path.cwd(),), options.config_name or "ppo_trainer")
        shown_group = options.package.removeprefix("_global_") if options.cfg else None
        return cls(tuple(map(Override.parse, pairs)), files, dialect, options.multirun, shown_group)

    def group_options(self, override: Override) -> list[str]:
        """Empty unless its key is a config group."""
        return self.files.group_options(override.key) if self.files else []

    def settings(self) -> dict[str, Any]:
        """`key=value` sets a key, `+key=value` and `++key=value` one that may be new, and `~key` takes it back."""
        for_files = [override for override in self.overrides if self._chooses_files(override)]
        settings = self.files.read(list(map(str, for_files)), self.dialect) if self.files else {}
        for override in self.overrides:
            if override in for_files:
                continue
            if override.prefix == "~":
                self._remove(override.key, settings)
            elif override.key.startswith("hydra/"):
                settings[override.key.replace("/", ".", 1) + ".name"] = override.value()
            elif re.match(r"[^.]*[/@]", override.key):  # further on, a name may have these, as a data source's does
                raise InputError(f"{override}: --config-path and --config-dir hold no such config group.")
            else:
                _set(override, settings)
        if any("${hydra" in str(value) for value in settings.values()):
            return self._about_the_job(settings) | settings
        return settings

    def _chooses_files(self, override: Override) -> bool:
        if self.files is None:
            return False
        return override.key == "hydra.searchpath" or bool(self.group_options(override))

    def _remove(self, removed: str, settings: dict[str, Any]) -> None:
        for key in list(settings):
            name = key.lstrip("+")
            if covers(removed, name) or covers(self.dialect.canonical(removed), self.dialect.canonical(name)):
                del settings[key]

    def _about_the_job(self, settings: dict[str, Any]) -> dict[str, Any]:
        """What `${hydra:...}` can ask about the command line."""
        layout = "hydra.job.config.override_dirname."
        left_out = setting_of(settings, layout + "exclude_keys") or ()
        task = [override for override in self.overrides if not override.key.startswith(("hydra.", "hydra/"))]
        named = sorted(str(override) for override in task if override.key not in left_out)
        dirname = (setting_of(settings, layout + "item_sep") or ",").join(named)
        dirname = dirname.replace("=", setting_of(settings, layout + "kv_sep") or "=")
        dirname = Secrets.of(settings).hidden_in(dirname)
        facts = {
            "hydra.job.name": Path(sys.argv[0]).stem,
            "hydra.job.override_dirname": _as_text(dirname),
            "hydra.overrides.task": [_as_text(str(override)) for override in task],
        }
        if self.files:
            facts["hydra.job.config_name"] = self.files.name
        return facts


def setting_of(settings: dict[str, Any], key: str) -> Any:
    return settings.get(key, settings.get(f"+{key}"))


def set_environment(settings: dict[str, Any], dialect: Dialect) -> None:
    """Obey `hydra.job.env_set`."""
    given = {key.lstrip("+"): value for key, value in settings.items()}
    keys = [key for key in given if key.startswith(ENVIRONMENT)]
    if keys:
        for key, value in interpolate(keys, given, {}, dialect).items():
            os.environ[key.removeprefix(ENVIRONMENT)] = str(value)


def _set(override: Override, settings: dict[str, Any]) -> None:
    for key, value in flatten({override.key: override.value()}):
        may_be_new = bool(override.prefix) or f"+{key}" in settings
        # It moves to the end, where it also wins over other spellings.
        settings.pop(key, None)
        settings.pop(f"+{key}", None)
        settings[f"+{key}" if may_be_new else key] = value


def _as_text(text: str) -> str:
    return text.replace("${", "\\${")


def _parser(usage: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage=usage, add_help=False, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"verl_like {__version__}")
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p", default="")
    parser.add_argument("--resolve", action="store_true")  # what `--cfg` prints is always resolved
    return parser
