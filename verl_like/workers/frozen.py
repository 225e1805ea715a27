"""The roles that are not trained: the reference, a policy that is only evaluated, and a reward model."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from verl_like.batch import Batch
from verl_like.dispatch import Output, by_tokens, worker_method
from verl_like.extras import KEPT_IDS
from verl_like.models.heads import ValueHead, language_head
from verl_like.models.kept_tokens import kept_log_probs
from verl_like.models.source import ModelSource
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import ModelPlan
from verl_like.sharded import tensor_store
from verl_like.workers.model import ModelWorker


class ReferenceWorker(ModelWorker):
    def __init__(self, rank: Rank, source: ModelSource, plan: ModelPlan, vocabulary: int, temperature: float) -> None:
        make_head = partial(language_head, vocabulary, temperature, plan.compile, False)
        super().__init__(rank, source, plan, make_head)
        self.model.readouts.append(kept_log_probs)

    @worker_method(by_tokens(KEPT_IDS))
    def log_probs(self, batch: Batch, may_stop: bool = True) -> Output:
        """Gives the column `log_probs`."""
        return self._infer(batch, "log_probs", may_stop=may_stop)

    @worker_method()
    def load(self, folder: Path, contents: Collection[str]) -> None:
        """Become the actor of a checkpoint."""
        if "model" in contents:
            group = self.rank.private_group("loading")
            tensor_store.load(self.model.stored_tensors(), folder / "state", group, self.rank.tick)
            self.model.version += 1


class RewardModelWorker(ModelWorker):
    def __init__(self, rank: Rank, source: ModelSource, plan: ModelPlan) -> None:
        super().__init__(rank, source, plan, lambda model: ValueHead())

    @worker_method(by_tokens())
    def values(self, batch: Batch) -> Output:
        """Gives the column `values`. A token's value is read one position before it."""
        return self._infer(batch, "values")
