"""The training step of PPO, GRPO and their family."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from verl_like.algorithms.mini_batches import mini_batches
from verl_like.checkpoints.progress import Progress
from verl_like.config import Config
from verl_like.data.prompts import Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.planning.plan import ModelShape, Plan
from verl_like.results import dumps, metrics
from verl_like.results.validation import validate
from verl_like.sampling.group_filter import training_samples
from verl_like.sampling.idle_steps import IdleSteps
from verl_like.sampling.sampler import BASELINE, Sampler
from verl_like.sampling.samples import Sample, groups_of
from verl_like.tracking.timings import Timings
from verl_like.tracking.trackers import Tracker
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
        self.job, self.config, self.plan, self.roles = job, job.config, plan, roles
        self.sampler, self.check_stop = sampler, check_stop
        self.learners = {"actor": roles.actor} | ({"critic": roles.critic} if roles.critic else {})
        self.last_samples: list[Sample] = []
        self._rejected = IdleSteps(self.config.trainer)

    def step(self, progress: Progress, timed: Timings) -> tuple[Progress, dict[str, float]]:
        step = progress.step + 1

        # Generate and score.
        samples, progress, step_metrics = self.sample(progress, timed)

        # Advantages.
        experience = self._experience(samples, step, timed)
        experience.add_reference_log_probs()
        experience.add_values()
        progress = experience.add_rewards(progress)
        experience.add_rollout_correction()
        experience.add_advantages()

        # Update.
        updates = self.updates(progress, timed)
        self._update(experience, updates)

        dumps.write(self.config.trainer.rollout_data_dir, step, samples, self.job.tokenizer, experience.batch)
        step_metrics |= experience.metrics
        step_metrics |= metrics.of_step(self.config, samples, experience.batch)
        step_metrics |= experience.old_policy.metrics(self.config.rollout)
        step_metrics |= updates.metrics
        return replace(progress, step=step, skipped_updates=updates.skipped_in_a_row), step_metrics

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

    def _experience(self, samples: list[Sample], step: int, timed: Timings) -> Experience:
        experience = Experience.of(self.config, self.roles, samples, step, timed)
        if self.config.algorithm.adv_estimator == "remax":
            data = self.job.train
            assert data is not None
            rows = [group[0].group % len(data) for group in groups_of(samples)]
            greedy = self.sampler.sample(data, rows, step, timed, BASELINE)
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
        self._rejected.record(experience.step, ALL_REJECTED if actor_updates.all_rejected else None)
