"""The command line: Hydra overrides in, one message and an exit status out."""

import contextlib
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import yaml

from verl_like.api.methods import Method
from verl_like.commands.command_line import CommandLine, set_environment
from verl_like.commands.sweep import is_sweep, sweep
from verl_like.config import Config
from verl_like.config.keys import Dialect
from verl_like.config.verl_keys import PPO
from verl_like.environment import quiet_libraries
from verl_like.errors import InputError, RunError
from verl_like.garbage import uncollected_imports
from verl_like.trainer.preemption import EXIT_STATUS, Preempted


def run_command(main: Callable[[list[str]], int | None]) -> NoReturn:
    """Exits with 2 for bad input, 1 for any other failure, 130 after Ctrl-C and 143 after SIGTERM."""
    log = logging.getLogger("verl_like")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with quiet_libraries():
            sys.exit(main(sys.argv[1:]))
    except RunError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except Preempted:
        sys.exit(EXIT_STATUS)


def parse_settings(arguments: Sequence[str], usage: str | None = None, dialect: Dialect = PPO) -> dict[str, Any]:
    """The settings of one run, for `load_config`."""
    line = CommandLine.parse(arguments, usage, dialect)
    if is_sweep(line) or line.shown_group is not None:
        raise InputError("Only main_ppo and main_sft take --multirun and --cfg.")
    settings = line.settings()
    set_environment(settings, dialect)
    return settings


def train(arguments: Sequence[str], usage: str | None, method: Method) -> int:
    """The whole of a command that trains. Returns the exit status."""
    line = CommandLine.parse(arguments, usage, method.dialect)
    if line.shown_group is not None:
        _show_settings(line, method)
        return 0
    if is_sweep(line):
        return sweep(line, method)
    settings = line.settings()
    set_environment(settings, method.dialect)
    config = method.load(settings)
    if config.trainer.dry_run == "config":
        print("The settings are valid.")
        return 0
    _run(config, method)
    return 0


def _run(config: Config, method: Method) -> None:
    """Both imports take seconds. A check of the settings waits for neither, and the ranks start between them."""
    from verl_like.trainer.pool_sources import EarlyPool

    with contextlib.closing(EarlyPool()) as pools:
        pools.start(config)
        with uncollected_imports():
            from verl_like.trainer.run import execute

            job_class = method.job_class()
        execute(config, job_class, pools, may_exit=True)


def _show_settings(line: CommandLine, method: Method) -> None:
    shown: Any = method.load({"actor_rollout_ref.model.path": "???"} | line.settings()).recorded()
    for name in filter(None, method.dialect.canonical(line.shown_group or "").split(".")):
        if not isinstance(shown, dict) or name not in shown:
            raise InputError(f"--package: {line.shown_group} is not among the settings.")
        shown = shown[name]
    print(yaml.safe_dump(shown, sort_keys=False), end="")
