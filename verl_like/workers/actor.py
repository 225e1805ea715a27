"""The policy that is trained."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from verl_like.algorithms.losses import actor_loss
from verl_like.batch import Batch
from verl_like.config.roles import ActorConfig
from verl_like.dispatch import Output, by_tokens, worker_method
from verl_like.extras import KEPT_IDS, ROUTES
from verl_like.models.heads import language_head
from verl_like.models.kept_tokens import kept_log_probs
from verl_like.models.lora import adapter_off
from verl_like.models.source import ModelSource
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import ModelPlan
from verl_like.sharded.replay import Replay
from verl_like.workers.learning import LearningWorker


class ActorWorker(LearningWorker):
    """`log_probs` and `update` give only the token `columns` that are named, unless that is None.

    Both also give the sample column `entropy`: the sum over the response's trained tokens.
    """

    def __init__(
        self, rank: Rank, source: ModelSource, plan: ModelPlan, config: ActorConfig, vocabulary: int, temperature: float
    ) -> None:
        make_head = partial(language_head, vocabulary, temperature, plan.keep_logits, config.calculate_sum_pi_squared)
        super().__init__(rank, source, plan, config.optim, make_head)
        self.model.readouts.append(kept_log_probs)
        self._replay = Replay(self.model, config.router_replay.mode)
        self._loss = partial(actor_loss, config=config)
        self._columns = ["log_probs", "entropy"]
        if config.calculate_sum_pi_squared:
            self._columns.append("sum_pi_squared")

    @worker_method(by_tokens(ROUTES, KEPT_IDS))
    def log_probs(self, batch: Batch, may_stop: bool = True, columns: Sequence[str] | None = None) -> Output:
        """Gives the columns `log_probs` and `entropy`. Between the updates of a step, it must not stop on SIGTERM."""
        output = self._replay.recorded(batch, lambda part: self._infer(part, *self._columns, may_stop=may_stop))
        return _for_driver(output, batch, columns)

    @worker_method(by_tokens(KEPT_IDS))
    def base_log_probs(self, batch: Batch) -> Output:
        """Gives the column `log_probs`, with the LoRA adapter off."""
        with adapter_off(self.model.model):
            return self._infer(batch, "log_probs")

    @worker_method(by_tokens(all_columns=True))
    def update(self, mini_batch: Batch, lr: float, columns: Sequence[str] | None = None) -> Output:
        """One optimizer step. Gives `log_probs` and `entropy` from before it, which are the old ones by default."""
        self.rank.make_room(self)
        output = self.learner.update(mini_batch, self._loss, lr, "log_probs", "entropy")
        return _for_driver(self._replay.with_metrics(output), mini_batch, columns)


def _for_driver(output: Output, batch: Batch, columns: Sequence[str] | None) -> Output:
    entropy_sums = batch.sum_per_sample(output.tokens["entropy"].double())
    tokens = output.tokens if columns is None else {name: output.tokens[name] for name in columns}
    return replace(output, tokens=tokens, samples={"entropy": entropy_sums})
