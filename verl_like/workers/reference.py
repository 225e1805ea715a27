"""The starting policy, frozen."""

from functools import partial

from verl_like.batch import Batch
from verl_like.dispatch import Output, by_tokens, worker_method
from verl_like.models.source import ModelSource
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import ModelPlan
from verl_like.training.sharded_model import ShardedModel
from verl_like.workers.actor import language_head
from verl_like.workers.base import Worker


class ReferenceWorker(Worker):
    def __init__(self, rank: Rank, source: ModelSource, plan: ModelPlan, vocabulary: int, temperature: float) -> None:
        super().__init__(rank)
        rank.make_room()
        self.share_size = plan.sequence_parallel
        head = partial(language_head, vocabulary=vocabulary, temperature=temperature, plan=plan)
        self.model = ShardedModel(rank, source, plan, head)

    def park(self) -> None:
        self.model.park()

    @worker_method(by_tokens())
    def log_probs(self, batch: Batch) -> Output:
        """Gives the column `log_probs`."""
        self.rank.make_room(self)
        return self.model.infer(batch, "log_probs")
