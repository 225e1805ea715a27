"""The policy that is trained."""

from functools import partial
from typing import Any

from verl_like.algorithms.losses import actor_loss
from verl_like.batch import Batch
from verl_like.config.roles import ActorConfig
from verl_like.dispatch import Output, by_tokens, worker_method
from verl_like.models.heads import LanguageHead, LogitRule
from verl_like.models.source import ModelSource
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import ModelPlan
from verl_like.workers.learning import LearningWorker

UPDATE_COLUMNS = ("advantages", "old_log_probs", "ref_log_probs", "loss_weights", "mean_weights")


def language_head(model: Any, vocabulary: int, temperature: float, plan: ModelPlan) -> LanguageHead:
    """Greedy rollouts are scored at temperature 1."""
    return LanguageHead(LogitRule.of(model, vocabulary), temperature or 1.0, plan.compile)


class ActorWorker(LearningWorker):
    def __init__(
        self, rank: Rank, source: ModelSource, plan: ModelPlan, config: ActorConfig, vocabulary: int, temperature: float
    ) -> None:
        head = partial(language_head, vocabulary=vocabulary, temperature=temperature, plan=plan)
        super().__init__(rank, source, plan, config.optim, head)
        self._loss = partial(actor_loss, config=config)

    @worker_method(by_tokens())
    def log_probs(self, batch: Batch) -> Output:
        """Gives the columns `log_probs` and `entropy`."""
        self.rank.make_room(self)
        return self.model.infer(batch, "log_probs", "entropy")

    @worker_method(by_tokens(*UPDATE_COLUMNS))
    def update(self, mini_batch: Batch, lr: float) -> Output:
        """One optimizer step. Without `old_log_probs`, the policy is taken as the old one, and gives its columns."""
        self.rank.make_room(self)
        columns = () if "old_log_probs" in mini_batch else ("log_probs", "entropy")
        return self.learner.update(mini_batch, self._loss, lr, *columns)
