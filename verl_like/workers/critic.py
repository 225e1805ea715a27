"""The value model."""

from functools import partial

from verl_like.algorithms.losses import critic_loss
from verl_like.batch import Batch
from verl_like.config.roles import CriticConfig
from verl_like.dispatch import Output, by_tokens, worker_method
from verl_like.models.heads import ValueHead
from verl_like.models.source import ModelSource
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import ModelPlan
from verl_like.workers.learning import LearningWorker


class CriticWorker(LearningWorker):
    def __init__(self, rank: Rank, source: ModelSource, plan: ModelPlan, config: CriticConfig) -> None:
        super().__init__(rank, source, plan, config.optim, lambda model: ValueHead())
        self._loss = partial(critic_loss, config=config)

    @worker_method(by_tokens())
    def values(self, batch: Batch) -> Output:
        """Gives the column `values`. A token's value is read one position before it."""
        return self._infer(batch, "values")

    @worker_method(by_tokens("values", "returns", "loss_weights", "mean_weights"))
    def update(self, mini_batch: Batch, lr: float) -> Output:
        self.rank.make_room(self)
        return self.learner.update(mini_batch, self._loss, lr)
