"""Each role's group, with the methods that the driver calls. The workers' methods of these names say what they do."""

from collections.abc import Collection
from pathlib import Path

from verl_like.batch import Batch
from verl_like.controller.group import WorkerGroup
from verl_like.controller.pool import ResourcePool
from verl_like.dispatch import Output
from verl_like.planning.plan import Hardware
from verl_like.workers.actor import ActorWorker
from verl_like.workers.critic import CriticWorker
from verl_like.workers.device import DeviceWorker
from verl_like.workers.frozen import ReferenceWorker, RewardModelWorker
from verl_like.workers.learning import LearningWorker


class LearnerGroup(WorkerGroup):
    """A role that is trained, and that checkpoints hold."""

    def update(self, mini_batch: Batch, lr: float) -> Output:
        raise NotImplementedError

    def start_saving(self, folder: Path, contents: Collection[str], background: bool) -> None:
        self.call_all(LearningWorker.start_saving, folder, contents, background)

    def finish_saving(self) -> list[str | None]:
        return self.call_all(LearningWorker.finish_saving)

    def load(self, folder: Path, contents: Collection[str]) -> None:
        self.call_all(LearningWorker.load, folder, contents)


class ActorGroup(LearnerGroup):
    """In a run that only validates, its workers are `ReferenceWorker`s, which offer `log_probs` and `load`."""

    def log_probs(self, batch: Batch, may_stop: bool = True) -> Output:
        return self.call_split(ActorWorker.log_probs, batch, may_stop)

    def base_log_probs(self, batch: Batch) -> Output:
        return self.call_split(ActorWorker.base_log_probs, batch)

    def update(self, mini_batch: Batch, lr: float) -> Output:
        return self.call_split(ActorWorker.update, mini_batch, lr)


class CriticGroup(LearnerGroup):
    def values(self, batch: Batch) -> Output:
        return self.call_split(CriticWorker.values, batch)

    def update(self, mini_batch: Batch, lr: float) -> Output:
        return self.call_split(CriticWorker.update, mini_batch, lr)


class ReferenceGroup(WorkerGroup):
    def log_probs(self, batch: Batch) -> Output:
        return self.call_split(ReferenceWorker.log_probs, batch)


class RewardModelGroup(WorkerGroup):
    def values(self, batch: Batch) -> Output:
        return self.call_split(RewardModelWorker.values, batch)


class DeviceGroup(WorkerGroup):
    """Each method gives one result for each rank."""

    def __init__(self, pool: ResourcePool) -> None:
        super().__init__(pool, "device", DeviceWorker)

    def hardware(self) -> list[Hardware]:
        return self.call_all(DeviceWorker.hardware, self._pool.nodes, self._pool.ranks_per_node)

    def versions(self) -> list[dict[str, str]]:
        return self.call_all(DeviceWorker.versions)

    def can_see(self, path: Path) -> list[bool]:
        return self.call_all(DeviceWorker.can_see, path)

    def memory(self) -> list[dict[str, float]]:
        return self.call_all(DeviceWorker.memory)

    def start_profile(self) -> None:
        self.call_all(DeviceWorker.start_profile)

    def stop_profile(self, folder: Path, step: int) -> None:
        self.call_all(DeviceWorker.stop_profile, folder, step)
