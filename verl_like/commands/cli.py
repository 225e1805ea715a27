"""The command line: Hydra overrides in, one message and an exit status out."""

import argparse
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from verl_like.commands.config_files import read_config_file
from verl_like.config import Config
from verl_like.config.keys import Dialect, covers
from verl_like.config.load import flatten
from verl_like.config.verl_keys import PPO
from verl_like.errors import InputError, RunError

QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


def run_command(main: Callable[[list[str]], int | None]) -> NoReturn:
    """Exits with 2 for bad input, 1 for any other failure, 130 after Ctrl-C and 143 after SIGTERM."""
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    log = logging.getLogger("verl_like")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        sys.exit(main(sys.argv[1:]))
    except RunError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def train(config: Config, job: str) -> int:
    """`job` is `module:class`. It takes seconds to import, which a check of the settings should not wait for."""
    if config.trainer.dry_run == "config":
        print("The settings are valid.")
        return 0
    from verl_like.trainer.run import run

    return run(config, pkgutil.resolve_name(job))


def parse_settings(arguments: Sequence[str], usage: str | None = None, dialect: Dialect = PPO) -> dict[str, Any]:
    """`key=value`, `+key=value` and `++key=value` set a key, and `~key` takes it back. Only a `+` key may be new."""
    if {"-h", "--help"} & set(arguments):
        print(usage)
        sys.exit(0)
    parser = argparse.ArgumentParser(usage=usage, add_help=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn")
    options, pairs = parser.parse_known_args(list(filter(None, map(str.strip, arguments))))
    settings: dict[str, Any] = {}
    if options.config_path or options.config_name:
        settings = read_config_file(options.config_path, options.config_name or "ppo_trainer", dialect)
    for argument in pairs:
        key, is_pair, text = argument.partition("=")
        if key.startswith("~"):
            settings = {name: value for name, value in settings.items() if not covers(key[1:], name.lstrip("+"))}
        elif not is_pair or not key.lstrip("+") or key.startswith("-"):
            raise InputError(f"{argument} is not of the form KEY=VALUE.")
        else:
            for name, value in flatten({key.lstrip("+"): _value(key, text)}):
                plus = "+" * (key.startswith("+") or f"+{name}" in settings)
                for earlier in (name, f"+{name}"):  # it moves to the end, where it also wins over other spellings
                    settings.pop(earlier, None)
                settings[plus + name] = value
    return settings


def _value(key: str, text: str) -> Any:
    """What Hydra's grammar cannot read, such as a path with a `~` or a template, is taken as YAML, JSON or text."""
    try:
        if re.fullmatch(r"[\d.]*_[\d.]+", text) and key.endswith("threshold"):
            return text  # LOW_HIGH, which Python would read as one number
        override = OverridesParser.create().parse_override(f"key={text}")
        if not override.is_sweep_override():
            return override.value()
    except HydraException:
        pass
    if not text.startswith(("[", '{"')):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise InputError(f"{key}={text}: the value cannot be read. Check its brackets and quotes.") from None
