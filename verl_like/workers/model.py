"""What the roles that hold a sharded model share."""

from collections.abc import Callable
from typing import Any

from verl_like.batch import Batch
from verl_like.dispatch import Output
from verl_like.models.packed_model import Head
from verl_like.models.source import ModelSource
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import ModelPlan
from verl_like.sharded.sharded_model import ShardedModel
from verl_like.workers.base import Worker


class ModelWorker(Worker):
    def __init__(self, rank: Rank, source: ModelSource, plan: ModelPlan, make_head: Callable[[Any], Head]) -> None:
        super().__init__(rank)
        rank.make_room()
        self.share_size = plan.sequence_parallel
        self.model = ShardedModel(rank, source, plan, make_head)

    def offload(self) -> None:
        self.model.offload()

    def _infer(self, batch: Batch, *columns: str, may_stop: bool = True) -> Output:
        self.rank.make_room(self)
        return self.model.infer(batch, *columns, may_stop=may_stop)
