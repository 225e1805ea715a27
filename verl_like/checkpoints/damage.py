"""Finding damage in a checkpoint before anything is loaded from it, and the newest checkpoint that has none."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from verl_like.checkpoints.run_folder import RunFolder
from verl_like.checkpoints.state import State
from verl_like.errors import InputError
from verl_like.models.lora import ADAPTER_FOLDER
from verl_like.sharded import checksums, tensor_store
from verl_like.sharded.checksums import Damaged


def verify(checkpoint: Path, roles: Collection[str]) -> None:
    """Reads all that a resume of these roles would read."""
    state = State.read(checkpoint)
    checksums.verify(checkpoint)
    for role in roles:
        if role not in state.roles or not (checkpoint / role).is_dir():
            raise Damaged(f"{checkpoint} holds no {role}, which these settings train.")
        if {"model", "optimizer"}.intersection(state.roles[role].contents):
            tensor_store.verify(checkpoint / role / "state")


def refuse_damaged_role(folder: Path) -> None:
    """For an export. `folder` is a checkpoint's `actor` or `critic`; one that verl wrote passes."""
    folder = folder.resolve()
    try:
        if (folder / "state").exists():
            tensor_store.verify(folder / "state")
        checksums.verify(folder / ADAPTER_FOLDER)
    except Damaged as error:
        whole = newest_whole(folder.parent, [folder.name])
        advice = f" The newest whole checkpoint is {whole}." if whole else ""
        raise Damaged(f"{error}{advice}") from None


@contextmanager
def naming_the_newest_whole(checkpoint: Path, roles: Collection[str]) -> Iterator[None]:
    """Adds to any word of damage in `checkpoint` how the run can go on."""
    try:
        yield
    except Damaged as error:
        whole = newest_whole(checkpoint, roles)
        if whole is None:
            advice = "No other checkpoint beside it is whole. To start afresh, set trainer.resume_mode=disable."
        else:
            advice = f"The newest whole checkpoint is {whole}. {how_to_resume_from(whole)}"
        raise Damaged(f"{error}\n{advice}") from None


def how_to_resume_from(checkpoint: Path) -> str:
    return f"To go on from it, set trainer.resume_mode=resume_path trainer.resume_from_path={checkpoint}"


def newest_whole(damaged: Path, roles: Collection[str]) -> Path | None:
    """Among the checkpoints beside a damaged one."""
    for checkpoint in reversed(RunFolder(damaged.parent).steps().values()):
        if checkpoint != damaged and _is_whole(checkpoint, roles):
            return checkpoint
    return None


def _is_whole(checkpoint: Path, roles: Collection[str]) -> bool:
    try:
        verify(checkpoint, roles)
    except InputError:
        return False
    return True
