"""The training step of PPO, GRPO and their family."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from verl_like.algorithms.advantages import token_rewards, with_advantages
from verl_like.algorithms.correction import corrected
from verl_like.algorithms.kl import kl_penalty, next_kl_coefficient
from verl_like.algorithms.mini_batches import mini_batches, resampled
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.controller import WorkerGroup
from verl_like.data.prompts import Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import RunError
from verl_like.planning.plan import ModelShape, Plan
from verl_like.results import dumps, metrics
from verl_like.results.validation import validate
from verl_like.sampling.group_filter import training_samples
from verl_like.sampling.idle_steps import IdleSteps
from verl_like.sampling.sampler import BASELINE, Sampler
from verl_like.sampling.samples import Sample, batch_of, groups_of
from verl_like.tracking.timings import Timings
from verl_like.tracking.trackers import Tracker
from verl_like.trainer.actor_updates import ActorUpdates
from verl_like.trainer.job import Progress
from verl_like.trainer.old_policy import OldPolicy
from verl_like.trainer.updates import Updates

log = logging.getLogger(__name__)
ALL_REJECTED = "Rollout correction left no token with a weight. Widen the thresholds of algorithm.rollout_correction."


class PpoInputs(Protocol):
    """What a step needs of the checked inputs."""

    config: Config
    tokenizer: Tokenizer
    train: Prompts | None
    val: Prompts | None
    shapes: dict[str, ModelShape]
    total_steps: int


@dataclass(frozen=True)
class Roles:
    actor: WorkerGroup
    reference: WorkerGroup | None
    critic: WorkerGroup | None


class PpoTrainer:
    """For an algorithm of your own, extend this and replace `step`."""

    def __init__(
        self, job: PpoInputs, plan: Plan, roles: Roles, sampler: Sampler, check_stop: Callable[[], None]
    ) -> None:
        self.job, self.config, self.plan, self.roles = job, job.config, plan, roles
        self.sampler, self.check_stop = sampler, check_stop
        self.learners = {"actor": roles.actor} | ({"critic": roles.critic} if roles.critic else {})
        self.last_samples: list[Sample] = []
        self._rejected = IdleSteps(self.config.trainer)

    def step(self, progress: Progress, timed: Timings) -> tuple[Progress, dict[str, float]]:
        config, algorithm, roles, step = self.config, self.config.algorithm, self.roles, progress.step + 1
        seed, correction = (config.data.order_seed, step), algorithm.rollout_correction

        samples, progress, found = self.sample(progress, timed)
        batch = self._batch(samples, step, timed)
        old = OldPolicy(roles.actor, batch, timed, correction.bypass_mode)
        if config.uses_reference:
            with timed("ref"):
                reference = roles.reference.log_probs if roles.reference else roles.actor.base_log_probs
                batch = batch.with_tokens(ref_log_probs=reference(batch).tokens["log_probs"])
        if roles.critic:
            with timed("values"):
                batch = batch.with_tokens(values=roles.critic.values(batch).tokens["values"])
        batch, progress = self._with_rewards(batch, old, progress, found)
        if correction.on and not correction.bypass_mode:
            batch, corrections = corrected(batch, old.log_probs(), correction)
            found |= corrections
        if config.actor.calculate_sum_pi_squared:
            batch = batch.with_tokens(old_log_probs=old.log_probs(), sum_pi_squared=old.column("sum_pi_squared"))
        with timed("adv"):
            batch = with_advantages(batch, algorithm)
            trained = resampled(batch, algorithm.pf_ppo, seed) if algorithm.use_pf_ppo else batch
        for_actor = ActorUpdates(config, roles.actor, trained, old, step)

        self.check_stop()  # the last moment at which the step can be dropped
        updates = self.updates(progress, timed)
        if roles.critic:
            updates.run("critic", roles.critic, mini_batches(trained, config.critic, seed))
        found |= for_actor.run(updates)
        self._rejected.record(step, ALL_REJECTED if for_actor.all_rejected else None)

        dumps.write(config.trainer.rollout_data_dir, step, samples, self.job.tokenizer, batch)
        found |= metrics.of_step(config, samples, batch) | old.metrics(config.rollout) | updates.metrics
        return replace(progress, step=step, skipped_updates=updates.skipped_in_a_row), found

    def sample(self, progress: Progress, timed: Timings) -> tuple[list[Sample], Progress, dict[str, float]]:
        """The next step's scored responses, the progress with its data position moved on, and metrics."""
        assert self.job.train is not None
        place = self.job.train, progress.position, progress.step + 1
        samples, position, found = training_samples(self.config, self.sampler, *place, timed)
        self.last_samples = samples
        return samples, replace(progress, position=position), found

    def updates(self, progress: Progress, timed: Timings) -> Updates:
        return Updates(self.config, self.plan, self.job.shapes, progress, self.job.total_steps, timed)

    def queue_state(self, progress: Progress) -> bytes | None:
        return None

    def validate(self, step: int, tracker: Tracker) -> dict[str, float]:
        assert self.job.val is not None
        return validate(self.config, self.sampler, self.job.val, self.job.tokenizer, step, tracker)

    def _batch(self, samples: list[Sample], step: int, timed: Timings) -> Batch:
        algorithm, data = self.config.algorithm, self.job.train
        named = dict.fromkeys(name for sample in samples for name in metrics.numeric(sample.outcome.extras))
        batch = batch_of(samples, list(named))
        if not batch.mask.any():
            log.warning("Step %d has no response with a score and a token, so nothing is updated.", step)
        if algorithm.rollout_correction.on and batch.rollout_log_probs[batch.mask].isnan().any():
            raise RunError(
                "Rollout correction needs the engine's log-probs; an agent loop must return response_logprobs."
            )
        if algorithm.adv_estimator == "remax" and data:
            rows = [group[0].group % len(data) for group in groups_of(samples)]
            greedy = self.sampler.sample(data, rows, step, timed, BASELINE)
            scores = torch.tensor([sample.outcome.score or 0.0 for sample in greedy], dtype=torch.float64)
            batch = batch.with_samples(greedy_scores=scores[batch.groups])
        return batch

    def _with_rewards(
        self, batch: Batch, old: OldPolicy, progress: Progress, found: dict[str, float]
    ) -> tuple[Batch, Progress]:
        """Adds the penalty's metrics to `found`."""
        algorithm, rewards = self.config.algorithm, token_rewards(batch)
        if not algorithm.use_kl_in_reward:
            return batch.with_tokens(rewards=rewards), progress
        adapted = progress.kl_coefficient if algorithm.kl_ctrl.type == "adaptive" else None
        coefficient = algorithm.kl_ctrl.kl_coef if adapted is None else adapted
        kl, mean = kl_penalty(batch.with_tokens(old_log_probs=old.log_probs()), algorithm.kl_penalty)
        following = next_kl_coefficient(coefficient, mean, int(batch.policy_lengths.count_nonzero()), algorithm.kl_ctrl)
        found |= {"actor/reward_kl_penalty": mean, "actor/reward_kl_penalty_coeff": coefficient}
        return batch.with_tokens(rewards=rewards - coefficient * kl), replace(progress, kl_coefficient=following)
