"""What the run loop needs from a kind of training."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from verl_like.checkpoints.progress import Progress
from verl_like.config import Config
from verl_like.controller import ResourcePool
from verl_like.controller.roles import LearnerGroup
from verl_like.data.order import Position
from verl_like.data.rows import Rows
from verl_like.models.source import ModelSource
from verl_like.planning.plan import Hardware, ModelShape, Plan
from verl_like.sampling.samples import Sample
from verl_like.tracking.timings import Timings
from verl_like.tracking.tracker import Tracker

__all__ = ["Job", "Progress", "Trainer"]  # users' steps import `Progress` from here


class Trainer(Protocol):
    """A job's workers, and the steps that drive them."""

    @property
    def learners(self) -> Mapping[str, LearnerGroup]:
        """The roles that a checkpoint holds."""

    @property
    def last_samples(self) -> Sequence[Sample]:
        """The scored responses of the latest step. Supervised training has none."""

    def step(self, progress: Progress, timed: Timings) -> tuple[Progress, dict[str, float]]:
        """It may raise `Abandoned`, but only while no weight has changed."""

    def queue_state(self, progress: Progress) -> bytes | None:
        """The responses that were started and are not trained at `progress`, for a checkpoint."""

    def validate(self, step: int, tracker: Tracker) -> dict[str, float]: ...


class Job(Protocol):
    """Checked inputs. Building one loads no weights and needs no cluster."""

    config: Config  # as it was given, or with what only the inputs could settle
    total_steps: int
    last_position: Position | None  # in the data, if reaching it also ends the run
    sources: dict[str, ModelSource]  # of the trained roles
    shapes: dict[str, ModelShape]

    @property
    def train(self) -> Rows[Any] | None:
        """None in a run that only validates."""

    def describe(self) -> str: ...

    def plan(self, hardware: Hardware) -> Plan: ...

    def start(self, pool: ResourcePool, plan: Plan) -> Trainer: ...

    def close(self) -> None: ...
