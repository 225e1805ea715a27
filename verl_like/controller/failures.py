"""From Ray's errors to one message: which rank failed first, why, and where the others wait."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from verl_like.errors import InputError, OutOfMemory, WorkerError

STACK_SECONDS = 5.0


def explained(hosts: Sequence[Any], failures: dict[int, RayError], stuck: list[int], what: str) -> Exception:
    """`failures` are by rank, and `stuck` are the ranks that have not returned."""
    import torch  # not sooner: see host.py

    rank = min(failures, key=lambda rank: _distance_from_the_cause(failures[rank]))
    error = failures[rank]
    if not isinstance(error, RayTaskError):
        message = f"Rank {rank} died in {what}: {_cause_of_death(error)}"
    elif isinstance(error.cause, InputError):
        return InputError(str(error.cause))
    elif isinstance(error.cause, torch.OutOfMemoryError):
        return OutOfMemory(f"Rank {rank} ran out of memory in {what}: {str(error.cause).split('. GPU')[0]}.")
    else:
        trace = str(error).partition("\n")[2].rstrip()  # the first line names Ray's task
        message = f"Rank {rank} raised in {what}:\n{trace}"
    return WorkerError(f"{message}\n{stacks_of(hosts, stuck)}".rstrip())


def stacks_of(hosts: Sequence[Any], ranks: list[int]) -> str:
    """Ranks that wait at the same place are named together."""
    if not ranks:
        return ""
    questions = [hosts[rank].stack.remote() for rank in ranks]
    answered, _ = ray.wait(questions, num_returns=len(questions), timeout=STACK_SECONDS)
    ranks_by_place = defaultdict(list)
    for rank, question in zip(ranks, questions, strict=True):
        stack = value_of(question) if question in answered else None
        place = f"waiting at:\n{stack}" if stack else "not answering.\n"
        ranks_by_place[place].append(str(rank))
    return "".join(f"Rank {', '.join(members)}: {place}" for place, members in ranks_by_place.items())


def value_of(answer: Any) -> Any:
    """None if the rank has died."""
    try:
        return ray.get(answer)
    except RayError:
        return None


def _distance_from_the_cause(error: RayError) -> int:
    """A death comes before an exception, and a lost connection only follows from another rank's failure."""
    if not isinstance(error, RayTaskError):
        return 0
    return 2 if "Connection" in str(error.cause) else 1


def _cause_of_death(error: RayError) -> str:
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    return " ".join(lines)[:600]
