"""Stopping a run that has nothing to learn from, step after step."""

from collections import Counter
from collections.abc import Sequence

from verl_like.agents.episode import Episode
from verl_like.config.trainer import TrainerConfig
from verl_like.errors import RunError
from verl_like.sampling.samples import Sample

FAILURES = {
    "timeout": "timed out",
    "error": "failed",
    "invalid": "got no finite score",
    "outage": "got no usable answer from a judge or a sandbox",
}


class IdleSteps:
    """Counts the steps in a row that have nothing to train on."""

    def __init__(self, config: TrainerConfig) -> None:
        self._limit = config.max_skipped_updates
        if config.total_training_steps:  # a shorter run must not succeed without any update
            self._limit = min(self._limit, config.total_training_steps)
        self._count = 0

    def record(self, step: int, reason: str | None) -> None:
        """`reason` says why the step has nothing to train on. None ends the streak."""
        if reason is None:
            self._count = 0
            return
        self._count += 1
        if self._count >= self._limit:
            raise RunError(
                f"Step {step}: there was nothing to train on {self._count} time(s) in a row "
                f"(trainer.max_skipped_updates). {reason}"
            )


def why_unscored(samples: Sequence[Sample]) -> str | None:
    """None if any response has a sampled token and a score. The 0 that stands in for a failure is no score."""
    problems = Counter(map(_problem, samples))
    if None in problems:
        return None
    counts = ", ".join(f"{count} {problem}" for problem, count in problems.items())
    reason = f"Of the last {len(samples)} responses, {counts}."
    for sample in samples:
        if sample.outcome.failure:
            return f"{reason} The first failure was on {sample.attempt.origin}: {sample.outcome.detail}"
    return reason


def _problem(sample: Sample) -> str | None:
    completion = sample.completion
    sampled = completion.mask.sum() if isinstance(completion, Episode) else len(completion.token_ids)
    if not sampled:
        return "had no sampled token"
    if sample.outcome.failure:
        return FAILURES[sample.outcome.failure]
    return None
