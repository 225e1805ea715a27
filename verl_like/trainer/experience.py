"""A step's scored responses as a batch, and the columns that its updates need."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from verl_like.algorithms.advantages import estimate
from verl_like.algorithms.correction import corrected
from verl_like.algorithms.episodes import episode_sums
from verl_like.algorithms.kl import next_kl_coefficient, penalised_rewards
from verl_like.algorithms.late_weights import weighs_late, with_what_weights_need
from verl_like.algorithms.mini_batches import resampled
from verl_like.algorithms.returns import reward_column
from verl_like.batch import Batch
from verl_like.checkpoints.progress import Progress
from verl_like.config import Config
from verl_like.deferred import PerResponse, Rows
from verl_like.errors import RunError
from verl_like.results import metrics
from verl_like.sampling.batches import deferred_batch_of, fresh_tokens
from verl_like.sampling.samples import Sample
from verl_like.tracking.timings import Timings
from verl_like.trainer.old_policy import OldPolicy
from verl_like.trainer.passes import column_from
from verl_like.trainer.roles import Roles

log = logging.getLogger(__name__)


class Experience:
    """Each `add_` method gives `batch` further columns. None of them changes a weight.

    The batch's token columns are deferred: see `Batch`.
    """

    def __init__(self, config: Config, roles: Roles, batch: Batch, fresh: Rows, step: int, timed: Timings) -> None:
        self._config = config
        self._roles = roles
        self._timed = timed
        self.step = step
        self.batch = batch
        self.old_policy = OldPolicy(config, roles.actor, batch, fresh, timed)
        self.metrics: dict[str, float] = {}

    @classmethod
    def of(cls, config: Config, roles: Roles, samples: Sequence[Sample], step: int, timed: Timings) -> "Experience":
        extras = dict.fromkeys(name for sample in samples for name in metrics.numeric(sample.outcome.extras))
        batch = deferred_batch_of(samples, list(extras))
        if not batch.policy_lengths.any():
            log.warning("Step %d has no response with a score and a token, so nothing is updated.", step)
        if config.algorithm.rollout_correction.on and _lacks_engine_log_probs(batch):
            raise RunError(
                "Rollout correction needs the engine's log-probs; an agent loop must return response_logprobs."
            )
        fresh = fresh_tokens(samples, batch, version=step - 1)
        return cls(config, roles, batch, fresh, step, timed)

    @property
    def seed(self) -> tuple[int, int]:
        """Of this step's draws on the driver."""
        return self._config.data.order_seed, self.step

    def add_greedy_scores(self, per_group: Sequence[float]) -> None:
        """ReMax's baseline."""
        scores = torch.tensor(per_group, dtype=torch.float64)
        self.batch = self.batch.with_samples(greedy_scores=scores[self.batch.groups])

    def add_reference_log_probs(self) -> None:
        if not self._config.uses_reference:
            return
        reference = self._roles.reference
        forward = reference.log_probs if reference else self._roles.actor.base_log_probs
        with self._timed("ref"):
            log_probs = column_from(forward, "log_probs", self.batch, self._config)
        self.batch = self.batch.with_tokens(ref_log_probs=log_probs)

    def add_teachers(self, samples: Sequence[Sample]) -> None:
        if not self._roles.teaching:
            return
        with self._timed("teacher"):
            self.batch = self._roles.teaching.taught(self.batch, samples)

    def add_values(self) -> None:
        if not self._roles.critic:
            return
        with self._timed("values"):
            values = column_from(self._roles.critic.values, "values", self.batch, self._config)
        self.batch = self.batch.with_tokens(values=values)

    def add_rewards(self, progress: Progress) -> Progress:
        """The scores, less any KL penalty. Returns `progress` with the penalty's next coefficient."""
        algorithm = self._config.algorithm
        self.batch = self.batch.with_tokens(rewards=reward_column(self.batch))
        if not (algorithm.use_kl_in_reward and self._config.learns_from_rewards):
            return progress

        coefficient = algorithm.kl_ctrl.kl_coef
        if algorithm.kl_ctrl.type == "adaptive" and progress.kl_coefficient is not None:
            coefficient = progress.kl_coefficient
        with_old = self.batch.with_tokens(old_log_probs=self.old_policy.log_probs())
        rewards, mean_kl = penalised_rewards(with_old, algorithm.kl_penalty, coefficient)
        self.batch = self.batch.with_tokens(rewards=rewards)
        self.metrics["actor/reward_kl_penalty"] = mean_kl
        self.metrics["actor/reward_kl_penalty_coeff"] = coefficient

        responses = int(episode_sums(self.batch, self.batch.policy_lengths).count_nonzero())
        next_coefficient = next_kl_coefficient(coefficient, mean_kl, responses, algorithm.kl_ctrl)
        return replace(progress, kl_coefficient=next_coefficient)

    def add_rollout_correction(self) -> None:
        """In bypass mode, each mini-batch is corrected just before its update instead."""
        correction = self._config.algorithm.rollout_correction
        if weighs_late(self._config):
            self.batch = with_what_weights_need(self.batch, self._config)
        elif correction.on and not correction.bypass_mode:
            self.batch, correction_metrics = corrected(self.batch, self.old_policy.log_probs(), correction)
            self.metrics |= correction_metrics

    def late_weight_metrics(self) -> dict[str, float]:
        """After the updates, when every old log-prob is known."""
        if not weighs_late(self._config):
            return {}
        _, of_weights = corrected(self.batch, self.old_policy.log_probs(), self._config.algorithm.rollout_correction)
        return of_weights

    def add_advantages(self) -> None:
        if not self._config.learns_from_rewards:
            self.batch = self.batch.with_tokens(advantages=PerResponse(torch.zeros(len(self.batch)), Batch.spread))
            return
        if self._config.actor.calculate_sum_pi_squared:
            self.batch = self.batch.with_tokens(
                old_log_probs=self.old_policy.log_probs(),
                sum_pi_squared=self.old_policy.column("sum_pi_squared"),
            )
        with self._timed("adv"):
            estimated = estimate(self.batch, self._config.algorithm)
        self.batch = estimated.batch
        self.metrics |= metrics.of_estimate(estimated)

    def to_train_on(self) -> Batch:
        algorithm = self._config.algorithm
        if not algorithm.use_pf_ppo:
            return self.batch
        with self._timed("adv"):
            return resampled(self.batch, algorithm.pf_ppo, self.seed)


def _lacks_engine_log_probs(batch: Batch) -> bool:
    return any(part.trained(part.rollout_log_probs).isnan().any() for part in batch.slices("rollout_log_probs"))
