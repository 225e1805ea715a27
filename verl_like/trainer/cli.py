"""The command line: Hydra overrides in, one message and an exit status out."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from verl_like.config.keys import covers
from verl_like.config.load import flatten
from verl_like.errors import InputError, RunError

QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}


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


def parse_settings(arguments: Sequence[str], usage: str | None = None) -> dict[str, Any]:
    """`key=value`, `+key=value` and `++key=value` mean the same, and `~key` takes a key back."""
    if {"-h", "--help"} & set(arguments):
        print(usage)
        sys.exit(0)
    settings: dict[str, Any] = {}
    for argument in filter(None, map(str.strip, arguments)):
        key, is_pair, text = argument.partition("=")
        if key.startswith("~"):
            settings = {name: value for name, value in settings.items() if not covers(key[1:], name)}
        elif not is_pair or not key.lstrip("+") or key.startswith("-"):
            raise InputError(f"{argument} is not of the form KEY=VALUE.")
        else:
            for name, value in flatten({key.lstrip("+"): _value(key, text)}):
                settings.pop(name, None)  # it moves to the end, where it also wins over other spellings
                settings[name] = value
    return settings


def _value(key: str, text: str) -> Any:
    """What Hydra's grammar cannot read, such as a path with a `~` or a template, is taken as YAML, JSON or text."""
    try:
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
