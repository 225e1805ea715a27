"""The training step of PPO, GRPO and their family."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from verl_like.algorithms.mini_batches import mini_batches
from verl_like.checkpoints.progress import Progress
from verl_like.config import Config
from verl_like.controller.roles import LearnerGroup
from verl_like.data.prompts import Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.planning.plan import ModelShape, Plan
from verl_like.results import dumps, metrics
from verl_like.results.validation import validate
from verl_like.rewards.outcome import TrainerState
from verl_like.sampling.async_batches import AsyncBatches
from verl_like.sampling.groups import Purpose
from verl_like.sampling.idle_steps import IdleSteps
from verl_like.sampling.sampler import Sampler
from verl_like.sampling.samples import Sample, groups_of
from verl_like.sampling.staleness import StalenessBound
from verl_like.sampling.sync_batches import SyncBatches
from verl_like.tracking.timings import Timings
from verl_like.tracking.tracker import Tracker
from verl_like.trainer.actor_updates import ActorUpdates
from verl_like.trainer.experience import Experience
from verl_like.trainer.roles import Roles
from verl_like.trainer.updates import Updates

ALL_REJECTED = "Rollout correction left no token with a weight. Widen the thresholds of algorithm.rollout_correction."


class PpoInputs(Protocol):
    """What a step needs of the checked inputs."""

    config: Config
    tokenizer: Tokenizer
    train: Prompts | None
    val: Prompts | None
    shapes: dict[str, ModelShape]
    total_steps: int


class PpoTrainer:
    """For an algorithm of your own, extend this and replace `step`."""

    def __init__(
        self, job: PpoInputs, plan: Plan, roles: Roles, sampler: Sampler, check_stop: Callable[[], None]
    ) -> None:
        self.job = job
        self.config = job.config
        self.plan = plan
        self.roles = roles
        self.sampler = sampler
        self.check_stop = check_stop
        self.learners: dict[str, LearnerGroup] = {"actor": roles.actor}
        if roles.critic:
            self.learners["critic"] = roles.critic
        self.last_samples: list[Sample] = []
        self._rejected = IdleSteps(self.config.trainer)

    def step(self, progress: Progress, timed: Timings) -> tuple[Progress, dict[str, float]]:
        step = progress.step + 1

        # Generate and score.
        samples, progress, step_metrics = self.sample(progress, timed)

        # Advantages.
        experience = self._experience(samples, step, timed)
        experience.add_reference_log_probs()
        experience.add_teachers(samples)
        experience.add_values()
        progress = experience.add_rewards(progress)
        experience.add_rollout_correction()
        experience.add_advantages()

        # Update.
        updates = self.updates(progress, timed)
        self._update(experience, updates)

        # Sync.
        self.sampler.service.publish(step, timed)

        dumps.write(self.config.trainer.rollout_data_dir, step, samples, self.job.tokenizer, experience.batch)
        step_metrics |= experience.metrics
        step_metrics |= metrics.of_step(self.config, samples, experience.batch)
        step_metrics |= experience.old_policy.metrics(self.config.rollout)
        step_metrics |= updates.metrics
        return replace(progress, step=step, skipped_updates=updates.skipped_in_a_row), step_metrics

    def sample(self, progress: Progress, timed: Timings) -> tuple[list[Sample], Progress, dict[str, float]]:
        """The next step's scored responses, the progress with its data position moved on, and metrics."""
        self._tell_the_reward(progress.step)
        self.sampler.service.publish(progress.step, timed)  # after a resume, or a step that did not
        taken = self._batches.take(progress, timed)
        self.last_samples = taken.samples
        return self.last_samples, replace(progress, position=taken.position, queue=None), taken.metrics

    def updates(self, progress: Progress, timed: Timings) -> Updates:
        return Updates(self.config, self.plan, self.job.shapes, progress, self.job.total_steps, timed)

    def queue_state(self, progress: Progress) -> bytes | None:
        return self._batches.stored(progress)

    def validate(self, step: int, tracker: Tracker) -> dict[str, float]:
        assert self.job.val is not None
        self._tell_the_reward(step)
        self.sampler.service.publish(step, Timings())
        return validate(self.config, self.sampler, self.job.val, self.job.tokenizer, step, tracker)

    @cached_property
    def _batches(self) -> SyncBatches | AsyncBatches:
        assert self.job.train is not None
        if not self.config.trainer.v1.is_async:
            return SyncBatches(self.config, self.sampler, self.job.train)
        bound = StalenessBound.of(self.config, self.plan, self.job.total_steps)
        return AsyncBatches(self.config, self.sampler, self.job.train, bound)

    def _tell_the_reward(self, steps_done: int) -> None:
        function = self.sampler.service.scoring.function
        if function and self.job.train:
            steps_per_epoch = len(self.job.train) // self.config.prompts_per_round
            function.trainer_state = TrainerState(steps_done, self.job.total_steps, steps_done / steps_per_epoch)

    def _experience(self, samples: list[Sample], step: int, timed: Timings) -> Experience:
        experience = Experience.of(self.config, self.roles, samples, step, timed)
        if self.config.algorithm.adv_estimator == "remax" and self.config.learns_from_rewards:
            data = self.job.train
            assert data is not None
            rows = [group[0].group % len(data) for group in groups_of(samples)]
            greedy = self.sampler.sample(data, rows, step, timed, Purpose.BASELINE)
            experience.add_greedy_scores([sample.outcome.score or 0.0 for sample in greedy])
        return experience

    def _update(self, experience: Experience, updates: Updates) -> None:
        batch = experience.to_train_on()
        actor_updates = ActorUpdates(self.config, self.roles.actor, experience.old_policy, experience.step)
        actor_updates.prepare(batch)
        self.check_stop()  # the last moment at which the step can be dropped
        if self.roles.critic:
            updates.run("critic", self.roles.critic, mini_batches(batch, self.config.critic, experience.seed))
        experience.metrics |= actor_updates.run(updates)
        experience.metrics |= experience.late_weight_metrics()
        self._rejected.record(experience.step, ALL_REJECTED if actor_updates.all_rejected else None)
