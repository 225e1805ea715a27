"""The actor's mini-batches of one step, with what each needs before its update."""

from collections.abc import Iterator
from statistics import fmean

import torch
from torch import Tensor

from verl_like.algorithms.correction import corrected, has_weight
from verl_like.algorithms.mini_batches import mini_batches, weighted, without_zero_advantages
from verl_like.algorithms.policy_losses import SELECTING, needs_zero_advantages, selected_tokens
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.controller.roles import ActorGroup
from verl_like.dispatch import Output
from verl_like.rollout.engine import seeds_of
from verl_like.trainer.old_policy import OldPolicy
from verl_like.trainer.updates import Updates
from verl_like.workers.actor import ActorWorker


class ActorUpdates:
    """`prepare` does all that needs the old policy. `run` changes the weights."""

    def __init__(self, config: Config, actor: ActorGroup, old: OldPolicy, step: int) -> None:
        self._config = config
        self._actor = actor
        self._old = old
        self._seed = (config.data.order_seed, step)
        self._is_due = step >= config.trainer.critic_warmup
        correction = config.algorithm.rollout_correction
        # Both look at the whole mini-batch under the present policy, which takes a forward pass of its own.
        self._selects = config.actor.policy_loss.loss_mode in SELECTING and config.learns_from_rewards
        self._corrects = correction.bypass_mode and (correction.weighs or correction.rejects)
        self._mini_batches: list[Batch] = []
        self._correction_metrics: list[dict[str, float]] = []  # of each mini-batch
        self._has_updated = False
        self.all_rejected = False  # whether rollout correction left nothing

    def prepare(self, batch: Batch) -> None:
        minis = list(mini_batches(batch, self._config.actor, self._seed)) if self._is_due else []
        if not (self._corrects or self._config.distils or needs_zero_advantages(self._config.actor)):
            minis = [without_zero_advantages(mini) for mini in minis]
        self._mini_batches = self._old.attach(minis)
        if self._is_due and self._config.algorithm.rollout_correction.on:
            # In bypass mode, each mini-batch may still show otherwise.
            self.all_rejected = self._corrects or not has_weight(batch)

    def run(self, updates: Updates) -> dict[str, float]:
        """Returns the metrics of bypass mode's corrections, as means over the mini-batches."""
        updates.run("actor", self, self._ready_mini_batches())
        if not self._correction_metrics:
            return {}
        names = self._correction_metrics[0]
        return {name: fmean(metrics[name] for metrics in self._correction_metrics) for name in names}

    def update(self, mini_batch: Batch, lr: float) -> Output:
        """For `Updates.run`. Only the first update's forward pass is the old policy's, so no other returns tokens."""
        shows_old_policy = not self._has_updated and self._old.lacks_any_of(mini_batch)
        columns = ["log_probs"] if shows_old_policy else []
        output = self._actor.call_split(ActorWorker.update, mini_batch, lr, columns)
        if shows_old_policy:
            self._old.learn_from(mini_batch, output)
        self._has_updated = True
        return output

    def _ready_mini_batches(self) -> Iterator[Batch]:
        """Each is made after the update before it."""
        for index, mini in enumerate(self._mini_batches):
            if self._selects or self._corrects:
                log_probs = self._present_log_probs(mini)
                if self._corrects:
                    mini = self._corrected(mini, log_probs)
                if self._selects:
                    mini = self._with_selection(mini, log_probs, index)
            yield mini

    def _present_log_probs(self, mini: Batch) -> Tensor:
        output = self._actor.call_split(ActorWorker.log_probs, mini, may_stop=False, columns=["log_probs"])
        if not self._has_updated:
            self._old.learn_from(mini, output)
        return output.tokens["log_probs"]

    def _corrected(self, mini: Batch, log_probs: Tensor) -> Batch:
        mini, metrics = corrected(mini, log_probs, self._config.algorithm.rollout_correction)
        self._correction_metrics.append(metrics)
        if has_weight(mini):
            self.all_rejected = False
        return weighted(mini, self._config.actor)  # the rejected tokens leave the denominators

    def _with_selection(self, mini: Batch, log_probs: Tensor, index: int) -> Batch:
        (seed,) = seeds_of((*self._seed, index), 1)
        tokens = mini.keep(["advantages", "old_log_probs"]).joined().tokens
        selected = selected_tokens(log_probs, tokens, self._config.actor, torch.Generator().manual_seed(seed))
        return mini.with_tokens(selected=mini.rows_of(selected))
