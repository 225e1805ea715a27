"""The training step of PPO, GRPO and their family."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from verl_like.algorithms.advantages import token_rewards, with_advantages
from verl_like.algorithms.kl import kl_penalty, next_kl_coefficient
from verl_like.algorithms.losses import needs_zero_advantages
from verl_like.algorithms.mini_batches import mini_batches, without_zero_advantages
from verl_like.batch import Batch
from verl_like.controller import WorkerGroup
from verl_like.data.order import Order
from verl_like.planning.plan import Plan
from verl_like.tracking.timings import Timings
from verl_like.tracking.trackers import Tracker
from verl_like.trainer import dumps, metrics
from verl_like.trainer.job import Progress
from verl_like.trainer.old_policy import OldPolicy
from verl_like.trainer.sampling import TRAINING, Sampler, batch_of
from verl_like.trainer.updates import Updates
from verl_like.trainer.validation import validate

if TYPE_CHECKING:
    from verl_like.trainer.ppo_job import PpoJob

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Roles:
    actor: WorkerGroup
    reference: WorkerGroup | None
    critic: WorkerGroup | None


class PpoTrainer:
    def __init__(
        self, job: "PpoJob", plan: Plan, roles: Roles, sampler: Sampler, check_stop: Callable[[], None]
    ) -> None:
        self.job, self.config, self.plan, self.roles = job, job.config, plan, roles
        self.sampler, self.check_stop = sampler, check_stop
        self.learners = {"actor": roles.actor} | ({"critic": roles.critic} if roles.critic else {})

    def step(self, progress: Progress, timed: Timings) -> tuple[Progress, dict[str, float]]:
        config, roles, data, step = self.config, self.roles, self.job.train, progress.step + 1
        assert data is not None
        order = Order(len(data), config.data.order_seed, config.data.shuffle)
        rows, position = order.take(progress.position, config.data.train_batch_size)
        samples = self.sampler.sample(data, rows, step, TRAINING, timed)
        batch = batch_of(samples)

        old = OldPolicy(roles.actor, batch, timed)
        if roles.reference:
            with timed("ref"):
                batch = batch.with_tokens(ref_log_probs=roles.reference.log_probs(batch).tokens["log_probs"])
        if roles.critic:
            with timed("values"):
                batch = batch.with_tokens(values=roles.critic.values(batch).tokens["values"])
        batch, progress, kl_metrics = self._with_rewards(batch, old, progress)
        with timed("adv"):
            batch = with_advantages(batch, config.algorithm)
            for_actor = self._actor_mini_batches(batch, step)
        for_actor = old.attach(for_actor)

        self.check_stop()  # the last moment at which the step can be dropped
        updates = Updates(config, self.plan, self.job.shapes, progress, self.job.total_steps, timed)
        if roles.critic:
            updates.run("critic", roles.critic, mini_batches(batch, config.critic, (config.data.order_seed, step)))
        old.learn_from(for_actor, updates.run("actor", roles.actor, for_actor))

        dumps.write(config.trainer.rollout_data_dir, step, samples, self.job.tokenizer, batch)
        found = metrics.of_step(config, samples, batch) | old.metrics(config.rollout) | kl_metrics | updates.metrics
        return replace(progress, step=step, position=position, skipped_updates=updates.skipped_in_a_row), found

    def validate(self, step: int, tracker: Tracker) -> dict[str, float]:
        assert self.job.val is not None
        return validate(self.config, self.sampler, self.job.val, self.job.tokenizer, step, tracker)

    def _with_rewards(
        self, batch: Batch, old: OldPolicy, progress: Progress
    ) -> tuple[Batch, Progress, dict[str, float]]:
        algorithm, rewards = self.config.algorithm, token_rewards(batch)
        if not algorithm.use_kl_in_reward:
            return batch.with_tokens(rewards=rewards), progress, {}
        adapted = progress.kl_coefficient if algorithm.kl_ctrl.type == "adaptive" else None
        coefficient = algorithm.kl_ctrl.kl_coef if adapted is None else adapted
        kl, mean = kl_penalty(batch.with_tokens(old_log_probs=old.all_log_probs()), algorithm.kl_penalty)
        following = next_kl_coefficient(
            coefficient, mean, int(torch.count_nonzero(batch.policy_lengths)), algorithm.kl_ctrl
        )
        found = {"actor/reward_kl_penalty": mean, "actor/reward_kl_penalty_coeff": coefficient}
        return batch.with_tokens(rewards=rewards - coefficient * kl), replace(progress, kl_coefficient=following), found

    def _actor_mini_batches(self, batch: Batch, step: int) -> list[Batch]:
        if not batch.mask.any():
            log.warning("Step %d has no response with a score and a token, so nothing is updated.", step)
        if step < self.config.trainer.critic_warmup:
            return []
        found = mini_batches(batch, self.config.actor, (self.config.data.order_seed, step))
        return list(found if needs_zero_advantages(self.config.actor) else map(without_zero_advantages, found))
