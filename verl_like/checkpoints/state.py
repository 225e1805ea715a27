"""A checkpoint's `state.json` and rollout queue: everything in it that is not a tensor."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from verl_like.checkpoints.progress import Progress
from verl_like.checkpoints.run_folder import STATE_FILE, refuse_if_verls, versions
from verl_like.config import Config
from verl_like.errors import InputError, summary
from verl_like.sharded import checksums
from verl_like.sharded.checksums import Damaged

FORMAT_VERSION = 1
QUEUE_FILE = "rollout_queue.bin"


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
    data_digest: str | None = None  # of the training rows, to which the progress's position refers

    @classmethod
    def of(cls, config: Config, progress: Progress, roles: dict[str, SavedRole], data_digest: str | None) -> Self:
        return cls(FORMAT_VERSION, progress, roles, config.recorded(), versions(), data_digest)

    def write(self, checkpoint: Path) -> None:
        stored = asdict(self)
        queue = stored["progress"].pop("queue")
        if queue is not None:
            (checkpoint / QUEUE_FILE).write_bytes(queue)
            checksums.write(checkpoint, [checkpoint / QUEUE_FILE])
        (checkpoint / STATE_FILE).write_text(json.dumps(stored, indent=2) + "\n")

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        """Without the queue, which may be large."""
        refuse_if_verls(checkpoint)
        path = checkpoint / STATE_FILE
        if not path.exists():
            raise Damaged(f"{checkpoint} has no {STATE_FILE}, and cannot be resumed.")
        try:
            stored = json.loads(path.read_text())
            if stored["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format {stored['format_version']}, and this release reads up to {FORMAT_VERSION}. "
                    "Upgrade verl_like."
                )
            progress = stored["progress"]
            if "last_healthy_step" not in progress:  # it is optional in this format
                skipped = max(progress.get("skipped_updates", {}).values(), default=0)
                progress["last_healthy_step"] = progress["step"] - skipped
            return TypeAdapter(cls).validate_python(stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"{path} is damaged ({summary(error)}).") from None

    def progress_with_queue(self, checkpoint: Path) -> Progress:
        path = checkpoint / QUEUE_FILE
        return replace(self.progress, queue=path.read_bytes() if path.exists() else None)
