"""Starting the engines: on the trainer's ranks, or in pools of their own."""

from dataclasses import dataclass
from typing import Any

from verl_like.config import Config
from verl_like.controller import ResourcePool
from verl_like.controller.engines import ColocatedEngines, EngineGroup
from verl_like.controller.separate import SeparateEngines
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.models.source import ModelSource
from verl_like.planning.plan import EnginePlan, Hardware
from verl_like.workers.rollout import EngineWorker, RolloutWorker, SeparateRolloutWorker


@dataclass(frozen=True)
class EngineStarter:
    trainer_pool: ResourcePool
    config: Config
    plan: EnginePlan
    policy: ModelSource
    tokenizer: Tokenizer
    vocabulary: int

    def colocated(self) -> ColocatedEngines:
        """The actor must be there."""
        group = EngineGroup(self.trainer_pool, RolloutWorker, *self._worker_arguments())
        self._add_agents(group, name="")
        self.trainer_pool.cleanups.callback(group.tell_to_pause)
        return ColocatedEngines(group)

    def separate(self, hardware: Hardware) -> SeparateEngines:
        """They are built in the background, so the trainer's models can load meanwhile."""
        pools = [self._reserve(hardware) for _ in range(hardware.ranks // self.plan.tensor_parallel)]
        engines = SeparateEngines(self.trainer_pool, pools, self._build, self.plan.dtype)
        self.trainer_pool.cleanups.callback(engines.close)
        engines.start()
        return engines

    def _reserve(self, hardware: Hardware) -> ResourcePool:
        ranks_per_node = min(self.plan.tensor_parallel, hardware.ranks_per_node)
        try:
            pool = self.trainer_pool.beside(self.plan.tensor_parallel // ranks_per_node, ranks_per_node)
        except InputError:
            raise InputError(
                f"actor_rollout_ref.rollout.nnodes={hardware.nodes} and rollout.n_gpus_per_node="
                f"{hardware.ranks_per_node} ask for {hardware.ranks} devices besides the trainer's "
                f"{self.trainer_pool.size}, and the cluster has fewer free."
            ) from None
        return self.trainer_pool.cleanups.enter_context(pool)

    def _build(self, pool: ResourcePool, number: int) -> EngineGroup:
        group = EngineGroup(pool, SeparateRolloutWorker, self.policy, *self._worker_arguments())
        self._add_agents(group, name=f"engine {number}")
        return group

    def _worker_arguments(self) -> tuple[Any, ...]:
        return self.plan, self.config.rollout, self.vocabulary, self.tokenizer.stop_ids

    def _add_agents(self, group: EngineGroup, name: str) -> None:
        if self.config.rollout.runs_agents:
            group.call_all(EngineWorker.add_agents, self.config, self.tokenizer, self.trainer_pool.join(), name)
