"""What the run loop needs from a kind of training."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from verl_like.checkpoints.progress import Progress
from verl_like.config import Config
from verl_like.controller import ResourcePool, WorkerGroup
from verl_like.data.order import Position
from verl_like.models.source import ModelSource
from verl_like.planning.plan import Hardware, ModelShape, Plan
from verl_like.sampling.samples import Sample
from verl_like.tracking.timings import Timings
from verl_like.tracking.trackers import Tracker
from verl_like.workers.actor import ActorWorker
from verl_like.workers.frozen import ReferenceWorker


class Trainer(Protocol):
    """A job's workers, and the steps that drive them."""

    @property
    def learners(self) -> Mapping[str, WorkerGroup]:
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

    def describe(self) -> str: ...

    def plan(self, hardware: Hardware) -> Plan: ...

    def start(self, pool: ResourcePool, plan: Plan) -> Trainer: ...

    def close(self) -> None: ...


def start_actor(
    pool: ResourcePool, config: Config, source: ModelSource, plan: Plan, vocabulary: int, temperature: float
) -> WorkerGroup:
    """One that is only evaluated gets no optimizer."""
    model, head = (source, plan.models["actor"]), (vocabulary, temperature)
    if config.trainer.val_only:
        return WorkerGroup(pool, "actor", ReferenceWorker, *model, *head)
    return WorkerGroup(pool, "actor", ActorWorker, *model, config.actor, *head)
