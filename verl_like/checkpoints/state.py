"""A checkpoint's `state.json`: everything in it that is not a tensor."""

import json
import logging
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from verl_like.checkpoints.progress import Progress
from verl_like.checkpoints.run_folder import STATE_FILE, refuse_foreign, versions
from verl_like.config import Config
from verl_like.config.keys import covers, expand
from verl_like.config.load import flatten
from verl_like.errors import InputError
from verl_like.sharded.tensor_store import read_index

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
QUEUE_FILE = "rollout_queue.bin"
# A resume that changes one of these cannot continue the same run.
RESULT_KEYS = expand(
    "{data,algorithm,reward,critic,A.model,A.actor,A.rollout,trainer.total_training_steps,trainer.total_epochs}"
)


@dataclass(frozen=True)
class SavedRole:
    contents: list[str]
    parameters: int


@dataclass(frozen=True)
class State:
    format_version: int
    progress: Progress
    roles: dict[str, SavedRole]
    settings: dict[str, Any]
    versions: dict[str, str]

    @classmethod
    def of(cls, config: Config, progress: Progress, roles: dict[str, SavedRole]) -> "State":
        return cls(FORMAT_VERSION, progress, roles, config.recorded(), versions())

    def write(self, folder: Path) -> None:
        stored = asdict(self)
        queue = stored["progress"].pop("queue")
        if queue is not None:
            (folder / QUEUE_FILE).write_bytes(queue)
        (folder / STATE_FILE).write_text(json.dumps(stored, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "State":
        refuse_foreign(folder)
        path = folder / STATE_FILE
        try:
            stored = json.loads(path.read_text())
            if stored["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format {stored['format_version']}, and this release reads up to {FORMAT_VERSION}. "
                    "Upgrade verl_like."
                )
            if (folder / QUEUE_FILE).exists():
                stored["progress"]["queue"] = (folder / QUEUE_FILE).read_bytes()
            return TypeAdapter(cls).validate_python(stored)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {' '.join(str(error).split())[:200]}") from None

    def check_resumable(self, folder: Path, config: Config, parameters: dict[str, int]) -> None:
        """`parameters` counts those of each trained role. Refuses what cannot work, and names what has changed."""
        for role, count in parameters.items():
            saved, key = self.roles.get(role), config.learner_key(role)
            if saved is None or not (folder / role).exists():
                raise InputError(f"{folder} holds no {role}, which these settings train.")
            if saved.parameters != count:
                raise InputError(
                    f"{folder} holds another model: its {role} has {saved.parameters} parameters, and the one in "
                    f"the settings has {count}. Correct the model's path, or use another trainer.default_local_dir."
                )
            if lacking := sorted(set(contents_to_load(config, role)) - set(saved.contents)):
                raise InputError(
                    f"{folder} holds no {' and no '.join(lacking)} for the {role}, only {saved.contents}. Set "
                    f"{key}.checkpoint.load_contents, or trainer.resume_mode=disable."
                )
            if contents_to_load(config, role):
                read_index(folder / role / "state")
        before, now = dict(flatten(self.settings)), {} if config.trainer.val_only else dict(flatten(config.recorded()))
        for key in now:
            if key in before and before[key] != now[key] and any(covers(prefix, key) for prefix in RESULT_KEYS):
                log.warning("Changed since the checkpoint: %s was %s, and is %s.", key, before[key], now[key])


def contents_to_load(config: Config, role: str) -> Collection[str]:
    settings = config.learner(role).checkpoint
    wanted = ("model", *settings.save_contents) if settings.load_contents is None else settings.load_contents
    return ({"model"} if config.trainer.val_only else {"model", "optimizer"}).intersection(wanted)
