"""How far a run has come."""

from dataclasses import dataclass, field

from verl_like.data.order import Position


@dataclass(frozen=True)
class Progress:
    """All state outside the models. Schedules and random draws follow from the step, so they have none."""

    run_id: str
    step: int = 0  # the last that was completed
    position: Position = field(default_factory=Position)
    kl_coefficient: float | None = None  # None until it has been adapted
    skipped_updates: dict[str, int] = field(default_factory=dict)  # in a row, by role
    queue: bytes | None = field(default=None, repr=False)  # rollouts that no step has trained on yet
    last_healthy_step: int = 0  # the last whose gradients were all finite, and not zero
