"""The models that a step of reinforcement learning calls."""

from dataclasses import dataclass

from verl_like.controller import WorkerGroup


@dataclass(frozen=True)
class Roles:
    actor: WorkerGroup
    reference: WorkerGroup | None
    critic: WorkerGroup | None
