"""The actor's mini-batches of one step, with what each needs before its update."""

from collections.abc import Iterator
from statistics import fmean

import torch

from verl_like.algorithms.correction import corrected, has_weight
from verl_like.algorithms.mini_batches import mini_batches, weighted, without_zero_advantages
from verl_like.algorithms.policy_losses import SELECTING, needs_zero_advantages, selected_tokens
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.controller import WorkerGroup
from verl_like.rollout.engine import seeds_of
from verl_like.trainer.old_policy import OldPolicy
from verl_like.trainer.updates import Updates


class ActorUpdates:
    """`prepare` does all that needs the old policy. `run` changes the weights."""

    def __init__(self, config: Config, actor: WorkerGroup, old: OldPolicy, step: int) -> None:
        self._config = config
        self._actor = actor
        self._old = old
        self._seed = (config.data.order_seed, step)
        self._is_due = step >= config.trainer.critic_warmup
        correction = config.algorithm.rollout_correction
        # Both look at the whole mini-batch under the present policy, which takes a forward pass of its own.
        self._selects = config.actor.policy_loss.loss_mode in SELECTING
        self._corrects = correction.bypass_mode and (correction.weighs or correction.rejects)
        self._mini_batches: list[Batch] = []
        self._corrections: list[dict[str, float]] = []
        self.all_rejected = False  # whether rollout correction left nothing

    def prepare(self, batch: Batch) -> None:
        cut = list(mini_batches(batch, self._config.actor, self._seed)) if self._is_due else []
        if not (self._corrects or needs_zero_advantages(self._config.actor)):
            cut = [without_zero_advantages(mini) for mini in cut]
        self._mini_batches = self._old.attach(cut)
        if self._is_due and self._config.algorithm.rollout_correction.on:
            # In bypass mode, each mini-batch may still show otherwise.
            self.all_rejected = self._corrects or not has_weight(batch)

    def run(self, updates: Updates) -> dict[str, float]:
        if outputs := updates.run("actor", self._actor, self._prepared()):
            self._old.learn_from(self._mini_batches[0].ids, outputs[0])
        return {name: fmean(each[name] for each in self._corrections) for name in next(iter(self._corrections), ())}

    def _prepared(self) -> Iterator[Batch]:
        actor = self._config.actor
        for index, mini in enumerate(self._mini_batches):
            if self._selects or self._corrects:
                present = self._actor.log_probs(mini, may_stop=False)
                log_probs = present.tokens["log_probs"]
                if index == 0:
                    self._old.learn_from(mini.ids, present)
                if self._corrects:
                    mini, metrics = corrected(mini, log_probs, self._config.algorithm.rollout_correction)
                    mini = weighted(mini, actor)
                    self._corrections.append(metrics)
                    if has_weight(mini):
                        self.all_rejected = False
                if self._selects:
                    generator = torch.Generator().manual_seed(seeds_of((*self._seed, index), 1)[0])
                    mini = mini.with_tokens(selected=selected_tokens(log_probs, mini.tokens, actor, generator))
            yield mini
