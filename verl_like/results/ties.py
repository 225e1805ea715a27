"""Noticing that a run is not learning, because its scores all tie."""

import logging
from collections import Counter
from collections.abc import Sequence

from verl_like.config import Config
from verl_like.results.generations import generation_of
from verl_like.sampling.samples import Sample, groups_of
from verl_like.tracking.text import number, quoted

log = logging.getLogger(__name__)

METRIC = "training/tied_groups_ratio"
STEPS_BEFORE_WARNING = 3
BASELINE_IS_NOT_THE_GROUP = ("gae", "reinforce_plus_plus", "remax")
CAUSES = (
    "The reward does not find the answer in the response, or the rows are too hard or too easy for this model.",
    "The scorer expects the prompt and the response together, as those of TinyZero and Logic-RL do. "
    "Set reward.score_prompt=true.",
    "The prompts hold a chat template's text already, and were rendered twice. Set data.rendered_prompts=true.",
)


class Ties:
    """Warns after three steps in a row without any difference in score, and again after 30, 300 and so on."""

    def __init__(self, config: Config, total_steps: int) -> None:
        self._config = config
        self._first_warning_after = min(STEPS_BEFORE_WARNING, total_steps)
        self._next_warning_after = self._first_warning_after
        self._steps_in_a_row = 0

    def metrics(self, samples: Sequence[Sample]) -> dict[str, float]:
        groups = _comparable_groups(samples)
        if not groups:
            return {}
        return {METRIC: sum(map(_all_tie, groups)) / len(groups)}

    def watch(self, step: int, samples: Sequence[Sample]) -> None:
        scored = [sample for sample in samples if sample.outcome.score is not None]
        if len(scored) < 2 or not self._config.learns_from_rewards:
            return
        groups = _comparable_groups(scored)
        if not groups or self._config.algorithm.adv_estimator in BASELINE_IS_NOT_THE_GROUP:
            groups = [scored]  # differences between prompts teach something too
        if not all(map(_all_tie, groups)):
            self._steps_in_a_row = 0
            return
        self._steps_in_a_row += 1
        if self._steps_in_a_row >= self._next_warning_after:
            self._next_warning_after = 10 * self._steps_in_a_row
            log.warning("%s", self._warning(step, scored))

    def _warning(self, step: int, scored: Sequence[Sample]) -> str:
        usual_score, count = Counter(sample.outcome.score for sample in scored).most_common(1)[0]
        example = next(sample for sample in scored if sample.outcome.score == usual_score)
        lines = [
            f"Step {step}: this run is not learning from its reward. In the last {self._steps_in_a_row} step(s), the "
            f"responses to each prompt all had the same score. In this step, {count} of {len(scored)} scored "
            f"{number(usual_score)}, such as this one:",
            generation_of(example).shown(),
            quoted("truth", example.attempt.ground_truth),
            "Possible causes:",
            *(f"- {cause}" for cause in [*self._seen_causes(scored), *CAUSES]),
        ]
        return "\n".join(lines)

    def _seen_causes(self, scored: Sequence[Sample]) -> list[str]:
        causes = []
        cut_off = sum(sample.completion.finish_reason == "length" for sample in scored)
        if cut_off > len(scored) / 2:
            limit = self._config.data.max_response_length
            causes.append(f"{cut_off} of {len(scored)} responses were cut off at data.max_response_length={limit}.")
        groups = _comparable_groups(scored)
        if groups and all(len({sample.attempt.solution_str for sample in group}) == 1 for group in groups):
            causes.append("The responses to each prompt are all the same text. Raise the rollout's temperature.")
        return causes


def _comparable_groups(samples: Sequence[Sample]) -> list[list[Sample]]:
    """The scored responses of each group that has at least two."""
    scored = [sample for sample in samples if sample.outcome.score is not None]
    return [group for group in groups_of(scored) if len(group) > 1]


def _all_tie(group: Sequence[Sample]) -> bool:
    return len({sample.outcome.score for sample in group}) == 1
