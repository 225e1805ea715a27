"""Which folder a run gets. Runs of several models may come with the same project and experiment names."""

import glob
import itertools
import logging
import re
from pathlib import Path

from verl_like.checkpoints.run_folder import RunFolder
from verl_like.checkpoints.state import State
from verl_like.config import Config
from verl_like.config.tree import flatten
from verl_like.errors import InputError

log = logging.getLogger(__name__)
MODEL_KEY = "actor_rollout_ref.model.path"


def folder_for(config: Config, parameters: dict[str, int]) -> RunFolder:
    """The folder in the settings, unless that is the default one and another model's run would be resumed there."""
    usual = RunFolder(config.trainer.folder)
    if config.trainer.default_local_dir or config.trainer.resume_mode != "auto":
        return usual
    model = dict(flatten(config.recorded()))[MODEL_KEY]
    model_name = re.sub(r"[^\w.-]", "_", Path(model).name)[:80]
    stem = f"{usual.path.name}@{model_name}"
    alternatives = [RunFolder(path) for path in sorted(usual.path.parent.glob(f"{glob.escape(usual.path.name)}@*"))]
    for folder in [usual, *alternatives]:
        state = _newest_state(folder)
        if state and _is_of(state, model, parameters):
            return folder
    if _newest_state(usual) is None:
        return usual
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    folders = (RunFolder(usual.path.with_name(name)) for name in names)
    free = next(folder for folder in folders if _newest_state(folder) is None)
    log.warning(
        "%s holds the run of another model, which stays as it is. This run starts afresh in %s. To choose the folder "
        "yourself, set trainer.default_local_dir.",
        usual.path,
        free.path,
    )
    return free


def _newest_state(folder: RunFolder) -> State | None:
    for checkpoint in reversed(folder.steps().values()):
        try:
            return State.read(checkpoint)
        except InputError:
            continue  # it is reported if the run is to resume from it
    return None


def _is_of(state: State, model: str, parameters: dict[str, int]) -> bool:
    for role, count in parameters.items():
        if role not in state.roles or state.roles[role].parameters != count:
            return False
    before = Path(dict(flatten(state.settings)).get(MODEL_KEY) or model).expanduser()
    now = Path(model).expanduser()
    has_moved = before.name == now.name and before.exists() != now.exists()  # also from the hub to a folder
    return has_moved or before.resolve() == now.resolve()
