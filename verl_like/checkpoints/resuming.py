"""Choosing the checkpoint to resume from, and checking it against the settings and the data."""

import filecmp
import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from verl_like.checkpoints import damage
from verl_like.checkpoints.progress import Progress
from verl_like.checkpoints.run_folder import STATE_FILE, RunFolder
from verl_like.checkpoints.state import State
from verl_like.config import Config
from verl_like.config.keys import covers, expand
from verl_like.config.secrets import Secrets, stands_in_for_a_secret
from verl_like.config.tree import flatten
from verl_like.data.order import Position
from verl_like.errors import InputError

log = logging.getLogger(__name__)
# A resume that changes one of these cannot continue the same run.
RESULT_KEYS = expand(
    "{data,algorithm,reward,critic,distillation,A.model,A.actor,A.rollout,trainer.{total_training_steps,total_epochs}}"
)
# Checkpoints hold the defaults of their time. Each of these is covered by what its key now does when it is unset.
FORMER_DEFAULTS = {"actor_rollout_ref.rollout.multi_turn.format": "hermes"}


def starting_point(config: Config, folder: RunFolder) -> Path | None:
    trainer = config.trainer
    if trainer.resume_mode == "disable":
        return None
    if trainer.resume_mode == "resume_path":
        path = Path(trainer.resume_from_path or "").expanduser().resolve()
        if not path.is_dir():
            raise InputError(f"trainer.resume_from_path: {path} does not exist.")
        return path
    steps = folder.steps()
    newest_step = max(folder.checkpoints() or steps, default=None)  # if none has a state, reading the last says so
    if newest_step is None:
        return None
    for step, path in steps.items():
        if step > newest_step:
            log.warning("%s has no %s, and is passed over for %s.", path, STATE_FILE, steps[newest_step])
    return steps[newest_step]


def resumed_progress(checkpoint: Path, config: Config, parameters: dict[str, int], data_digest: str | None) -> Progress:
    """`parameters` counts those of each trained role. Refuses what cannot work, and names what has changed."""
    with damage.naming_the_newest_whole(checkpoint, parameters.keys()):
        state = State.read(checkpoint)
        for role, count in parameters.items():
            _check_role(checkpoint, state, config, role, count)
        damage.verify(checkpoint, parameters.keys())
    progress = state.progress_with_queue(checkpoint)
    if config.trainer.val_only:
        return progress
    _name_changed_settings(state, config)
    if not _has_other_data(state, config, data_digest):
        return progress
    log.warning(
        "The training data has changed since the checkpoint: data.train_files=%s has other rows now. The run goes on "
        "with step %d, and takes the new data from its beginning.",
        ", ".join(config.data.train_files),
        progress.step + 1,
    )
    return replace(progress, position=Position(), queue=None)


def contents_to_load(config: Config, role: str) -> Collection[str]:
    settings = config.learner(role).checkpoint
    wanted = settings.load_contents
    if wanted is None:
        wanted = ("model", *settings.save_contents)
    loadable = {"model"} if config.trainer.val_only else {"model", "optimizer"}
    return loadable.intersection(wanted)


def _check_role(checkpoint: Path, state: State, config: Config, role: str, parameters: int) -> None:
    saved = state.roles.get(role)
    if saved is None:
        raise InputError(f"{checkpoint} holds no {role}, which these settings train.")
    if saved.parameters != parameters:
        raise InputError(
            f"{checkpoint} holds another model: its {role} has {saved.parameters} parameters, and the one in "
            f"the settings has {parameters}. Correct the model's path, or use another trainer.default_local_dir."
        )
    lacking = sorted(set(contents_to_load(config, role)) - set(saved.contents))
    if lacking:
        raise InputError(
            f"{checkpoint} holds no {' and no '.join(lacking)} for the {role}, only {saved.contents}. Set "
            f"{config.learner_key(role)}.checkpoint.load_contents, or trainer.resume_mode=disable."
        )


def _name_changed_settings(state: State, config: Config) -> None:
    """Secrets are not compared. A checkpoint of an earlier release may hold them as they were."""
    settings_before = dict(flatten(Secrets.of(state.settings).hidden_in_setting("", state.settings)))
    for key, now in flatten(config.recorded()):
        before = settings_before.get(key, now)
        if before == now or not any(covers(prefix, key) for prefix in RESULT_KEYS):
            continue
        if now is None and before == FORMER_DEFAULTS.get(key):
            continue
        if stands_in_for_a_secret(now) and not stands_in_for_a_secret(before):
            continue
        log.warning("Changed since the checkpoint: %s was %s, and is %s.", key, before, now)


def _has_other_data(state: State, config: Config, data_digest: str | None) -> bool:
    if state.data_digest and data_digest:
        return state.data_digest != data_digest
    files = config.data.train_files
    files_before = state.settings.get("data", {}).get("train_files", files)
    return len(files_before) != len(files) or not all(map(_is_the_same_file, files_before, files))


def _is_the_same_file(name_before: str, name: str) -> bool:
    """For a checkpoint without a fingerprint. If the earlier file is gone, only the name can tell."""
    before = Path(name_before).expanduser()
    now = Path(name).expanduser()
    if before.is_file() and now.is_file():
        return before.samefile(now) or filecmp.cmp(before, now, shallow=False)
    return before.name == now.name
