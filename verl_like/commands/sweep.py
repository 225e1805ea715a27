"""Hydra's `--multirun`: one run for each combination of values, one after another, each in a folder of its own."""

import contextlib
import itertools
import logging
import math
import re
import shlex
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from verl_like.api.methods import Method
from verl_like.commands.command_line import CommandLine, set_environment, setting_of
from verl_like.commands.overrides import MOST_RUNS, Override
from verl_like.config import Config
from verl_like.config.interpolation import HYDRA_DEFAULTS
from verl_like.config.secrets import Secrets
from verl_like.config.tree import flatten
from verl_like.errors import InputError, RunError

log = logging.getLogger(__name__)
PARAMETERS = "hydra.sweeper.params."
LONGEST_LABEL = 100
# Settings that no two runs may share, with what joins a run's label to them. The folders may be built from the name.
OWN_TO_EACH_RUN = {
    "trainer.experiment_name": "-",
    "trainer.default_local_dir": "/",
    "trainer.rollout_data_dir": "/",
    "trainer.validation_data_dir": "/",
    "global_profiler.save_path": "/",
}


@dataclass
class SweptRun:
    label: str  # the swept values, fit for a file's name
    settings: dict[str, Any]


def is_sweep(line: CommandLine) -> bool:
    return line.multirun or setting_of(_unswept_settings(line), "hydra.mode") == "MULTIRUN"


def sweep(line: CommandLine, method: Method) -> int:
    """A run that fails does not stop the others. Returns the exit status."""
    runs = plan_sweep(line, method)
    if all(_config_of(run, method).trainer.dry_run == "config" for run in runs):
        print(f"The settings of all {len(runs)} runs are valid.")
        return 0
    from verl_like.trainer.pool_sources import KeptPool
    from verl_like.trainer.run import execute

    status = 0
    outcomes = []
    folders = []
    with contextlib.closing(KeptPool()) as pools:
        for number, run in enumerate(runs, 1):
            log.info("\nRun %d of %d: %s", number, len(runs), run.label)
            try:
                set_environment(run.settings, method.dialect)
                config = method.load(run.settings)
                stored = execute(config, method.job_class(), pools, may_exit=True)
            except RunError as error:
                print(f"Error: {error}", file=sys.stderr)
                status = max(status, 2 if isinstance(error, InputError) else 1)
                outcomes.append(f"  {run.label}: failed")
            else:
                outcomes.append(f"  {run.label}: {stored.folder}")
                if not config.trainer.dry_run:
                    folders.append(str(stored.folder))
    print("The sweep's runs:", *outcomes, sep="\n")
    if folders:
        print(f"To compare them: python -m trainer.plot {shlex.join(folders)}")
    return status


def plan_sweep(line: CommandLine, method: Method) -> list[SweptRun]:
    """The settings of every run are checked before the first one starts."""
    unswept = _unswept_settings(line)
    for plug_in in ("launcher", "sweeper"):
        name = setting_of(unswept, f"hydra.{plug_in}.name")
        if name not in (None, "basic"):
            raise InputError(f"hydra/{plug_in}={name} is not supported: a sweep tries every combination, in turn.")
    overrides = [*_parameters_in_files(unswept), *line.overrides]
    choices = _choices(overrides, line)
    if math.prod(map(len, choices.values())) > MOST_RUNS:
        raise InputError(f"A sweep may have at most {MOST_RUNS} runs.")

    started = time.localtime()
    sweep_folder = re.sub(r"\$\{now:(.*?)\}", lambda now: time.strftime(now[1], started), _sweep_folder(unswept))
    runs = []
    for number, texts in enumerate(itertools.product(*choices.values())):
        chosen = {place: replace(overrides[place], text=text) for place, text in zip(choices, texts, strict=True)}
        own_line = replace(line, overrides=tuple(chosen.get(place, item) for place, item in enumerate(overrides)))
        settings = own_line.settings() | {
            "hydra.mode": "MULTIRUN",
            "hydra.job.num": number,
            "hydra.sweep.dir": sweep_folder,
            "hydra.runtime.output_dir": "${verl_like.absolute:${hydra.sweep.dir}}/${hydra.sweep.subdir}",
        }
        if setting_of(unswept, "hydra.sweep.dir") and not setting_of(settings, "trainer.default_local_dir"):
            settings["trainer.default_local_dir"] = "${hydra:runtime.output_dir}"
        runs.append(SweptRun(_label(list(chosen.values())) or str(number), settings))
    if len({run.label.casefold() for run in runs}) < len(runs):
        for number, run in enumerate(runs):
            run.label = f"{number}_{run.label}"
    _keep_apart(runs, method)
    return runs


def _sweep_folder(settings: dict[str, Any]) -> str:
    return str(setting_of(settings, "hydra.sweep.dir") or HYDRA_DEFAULTS["hydra.sweep.dir"])


def _unswept_settings(line: CommandLine) -> dict[str, Any]:
    """Those that say how to sweep: the `hydra` keys, and the files, of which a group may be chosen."""

    def counts(override: Override) -> bool:
        if line.group_options(override):
            return override.swept_texts(line.group_options(override)) is None
        return override.key.startswith(("hydra.", "hydra/"))

    return replace(line, overrides=tuple(filter(counts, line.overrides))).settings()


def _parameters_in_files(settings: dict[str, Any]) -> list[Override]:
    arguments = [f"{key.lstrip('+')}={value}" for key, value in settings.items()]
    return [Override.parse(text.removeprefix(PARAMETERS)) for text in arguments if text.startswith(PARAMETERS)]


def _choices(overrides: list[Override], line: CommandLine) -> dict[int, list[str]]:
    """The values of each override that sweeps, by its place. A later override of the same key replaces it."""
    last_place = {line.dialect.canonical(override.key): place for place, override in enumerate(overrides)}
    choices = {}
    for place in sorted(last_place.values()):
        override = overrides[place]
        if override.key.startswith("hydra."):
            continue
        texts = override.swept_texts(line.group_options(override))
        if texts:
            choices[place] = texts
    return choices


def _label(chosen: list[Override]) -> str:
    parts = []
    for override in chosen:
        name = override.key.rpartition(".")[2]
        value = override.value()
        shown = Secrets.of({override.key: value}).hidden_in_setting(override.key, value)
        parts.append(f"{name}={shown}")
    return re.sub(r"[^\w.=+-]+", "_", "_".join(parts), flags=re.ASCII)[:LONGEST_LABEL]


def _keep_apart(runs: list[SweptRun], method: Method) -> None:
    for key, joint in OWN_TO_EACH_RUN.items():
        values = [dict(flatten(_config_of(run, method).model_dump()))[key] for run in runs]
        for run, value in zip(runs, values, strict=True):
            if value is None:
                continue
            own_value = f"{value}{joint}{run.label}" if values.count(value) > 1 else value
            run.settings[key] = own_value  # also if it is unchanged: `${now:...}` would give another one next time
    for run in runs:  # so that the runs can be compared afterwards
        run.settings["trainer.logger"] = list(dict.fromkeys([*_config_of(run, method).trainer.logger, "file"]))


def _config_of(run: SweptRun, method: Method) -> Config:
    try:
        with _silenced():
            return method.load(run.settings)
    except InputError as error:
        raise InputError(f"In the run {run.label}: {error}") from None


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """A run gives the warnings about its settings once, when it starts."""
    settings_log = logging.getLogger("verl_like.config")
    level = settings_log.level
    settings_log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        settings_log.setLevel(level)
