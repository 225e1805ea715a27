"""A generative reward model: an engine whose weights come from files, and never change."""

from collections.abc import Sequence

import torch

from verl_like.config.rollout import RolloutConfig
from verl_like.dispatch import worker_method
from verl_like.models.source import ModelSource
from verl_like.models.weights import Weights, read_weights, stored_buffers, stored_tensors
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import EnginePlan
from verl_like.workers.rollout import EngineWorker


class JudgeWorker(EngineWorker):
    def __init__(
        self,
        rank: Rank,
        source: ModelSource,
        plan: EnginePlan,
        config: RolloutConfig,
        vocabulary: int,
        stop_ids: Sequence[int],
    ) -> None:
        super().__init__(rank, source, plan, config, vocabulary, stop_ids)
        self._source = source
        self._skeleton = source.skeleton()
        self._has_weights = False

    @worker_method()
    def wake(self) -> None:
        """After a sleep it reads its files again. The kernel keeps them in memory if there is room."""
        self.rank.make_room(self)
        if not self._has_weights:
            self.engine.load_weights(self._weights())
            self._has_weights = True
        self.engine.wake()

    @worker_method()
    def offload(self) -> None:
        if self._plan.sleep and self._has_weights:
            self.engine.sleep()
            self._has_weights = False

    def _weights(self) -> Weights:
        """Each tensor once, under the name that the actor would give it."""
        model = self._skeleton
        buffers = stored_buffers(model)
        first_names = {id(tensor): name for name, tensor in stored_tensors(model).items()}
        tensors = model.state_dict(keep_vars=True)
        for stored_name, stored in read_weights(model, self._source):
            name = first_names.pop(id(tensors[stored_name]), None)
            if name is not None:
                dtype = None if name in buffers else getattr(torch, self._plan.dtype)
                yield name, stored[...].to(self.rank.device, dtype)
                self.rank.tick()
