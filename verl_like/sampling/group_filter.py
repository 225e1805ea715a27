"""Which scored groups are trained on. DAPO's dynamic sampling (Yu et al., 2025) keeps those whose scores differ."""

import logging
from typing import Any

from verl_like.config import Config
from verl_like.errors import RunError
from verl_like.sampling.groups import Group
from verl_like.sampling.idle_steps import IdleSteps, why_unscored
from verl_like.sampling.samples import Sample
from verl_like.sampling.scoring import Scoring

log = logging.getLogger(__name__)

KEY = "algorithm.filter_groups"
NAMES_OF_THE_SCORE = ("score", "reward", "seq_reward", "seq_final_reward")
HOPELESS_ROUNDS = 20  # without any surviving group, if they also covered every row


class GroupFilter:
    """It also counts the groups, and stops a run that gets nowhere. A round is `config.prompts_per_round` of them."""

    def __init__(self, config: Config, rows: int, scoring: Scoring) -> None:
        self._config = config
        self._settings = config.algorithm.filter_groups
        self._rows = rows
        self._scoring = scoring
        self._unscored = IdleSteps(config.trainer)
        self._round: list[Group] = []
        self._rounds = 0  # since the last batch
        self._rejected = 0  # since the last batch

    def keeps(self, group: Group) -> bool:
        """For a group that has its scores."""
        assert group.samples is not None
        if not self._settings.enable or len(group.samples) == 1:
            return True
        if group.scores_differ is None:
            values = [self._value_of(sample) for sample in group.samples if self._has_value(sample)]
            group.scores_differ = any(value != values[0] for value in values)
        return group.scores_differ

    def count(self, group: Group, kept: int, step: int) -> None:
        """Once for each scored group. `kept` groups are ready for `step`, with this one if it is kept."""
        self._round.append(group)
        if not self.keeps(group):
            self._rejected += 1
        if len(self._round) < self._config.prompts_per_round:
            return
        self.end_round(step)
        if self._settings.enable and kept < self._config.data.train_batch_size:
            self._report_shortage(kept, step)

    def end_round(self, step: int) -> None:
        groups = self._round
        if not groups:
            return
        self._round = []
        self._rounds += 1
        self._scoring.warn_of_failures([score for group in groups for score in group.scores])
        self._unscored.record(step, why_unscored([sample for group in groups for sample in group.samples or ()]))

    def end_batch(self) -> dict[str, float]:
        """Returns the batch's metrics."""
        metrics: dict[str, float] = {"train/num_gen_batches": self._rounds, "train/filtered_groups": self._rejected}
        self._rounds = 0
        self._rejected = 0
        return metrics if self._settings.enable else {}

    def _report_shortage(self, kept: int, step: int) -> None:
        needed = self._config.data.train_batch_size
        state = (
            f"Step {step}: after {self._rounds} round(s), {kept} of {needed} groups differ in {self._settings.metric}"
        )
        is_hopeless = not kept and self._rounds >= HOPELESS_ROUNDS and self._rejected >= self._rows
        if is_hopeless or 0 < self._settings.max_num_gen_batches <= self._rounds:
            raise RunError(f"{state}. The rows are too easy or too hard, or {KEY}.max_num_gen_batches is too low.")
        log.info("%s.", state)

    def _has_value(self, sample: Sample) -> bool:
        metric = self._settings.metric
        if sample.outcome.score is None:
            return False
        if metric in NAMES_OF_THE_SCORE or metric in sample.outcome.extras:
            return True
        if sample.outcome.failure:
            return False
        raise RunError(f"{KEY}.metric={metric}, but the reward on {sample.attempt.origin} has no such entry.")

    def _value_of(self, sample: Sample) -> Any:
        return sample.outcome.extras.get(self._settings.metric, sample.outcome.score)
