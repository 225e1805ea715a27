"""Who scores a response: the reward function, the reward model, or the agent loop itself."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from verl_like.agents.episode import Episode
from verl_like.config import Config
from verl_like.data.prompts import Prompt
from verl_like.data.tokenizer import Tokenizer
from verl_like.rewards.outcome import Outcome, with_overlong_penalty
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.router import Router
from verl_like.rollout.messages import Drawn
from verl_like.sampling.attempts import Attempts
from verl_like.sampling.episode_outcomes import EpisodeOutcomes
from verl_like.sampling.judge_engines import JudgeEngines
from verl_like.sampling.samples import Sample

log = logging.getLogger(__name__)


@dataclass
class Pending:
    """A score on its way. The outcome in `sample` stands, unless one of the other two fields gives another."""

    sample: Sample
    from_function: Future[Outcome] | None = None
    awaits_model: bool = False  # one that needs the trainer's devices: a classifier, or the function's judge

    @property
    def is_known(self) -> bool:
        return not self.awaits_model and (self.from_function is None or self.from_function.done())


@dataclass
class Scoring:
    """A classifier, the `model`, scores training, and validation too if there is no function."""

    config: Config
    tokenizer: Tokenizer
    function: RewardPool | None
    model: Callable[[Sequence[Sample]], list[float]] | None
    check_stop: Callable[[], None]
    scores_training: bool = True  # False gives every training response a score of 0
    router: Router | None = None  # to the function's judge
    judge: JudgeEngines | None = None  # if that runs on our own engines

    def __post_init__(self) -> None:
        self._attempts = Attempts(self.config, self.tokenizer, self.function)
        self._episodes = EpisodeOutcomes()

    def submit(self, prompt: Prompt, group: int, drawn: Drawn, validating: bool) -> Pending:
        """Scoring starts now, unless the result `awaits_batch`."""
        completion = drawn.completion
        sample = Sample(prompt, group, completion, self._attempts.of(prompt, completion), Outcome(), drawn.versions)
        own_outcome = self._episodes.of(prompt, completion) if isinstance(completion, Episode) else None
        if own_outcome is not None:
            return Pending(replace(sample, outcome=own_outcome))
        if not len(completion.token_ids):
            return Pending(sample)
        if not validating and not self.scores_training:
            return Pending(replace(sample, outcome=Outcome(0.0)))
        judge_takes_turns = self.judge is not None and self.judge.takes_turns
        if self.function and (validating or not self.model) and not judge_takes_turns:
            return Pending(sample, self.function.submit(sample.attempt))
        return Pending(sample, awaits_model=True)

    def awaits_batch(self, score: Pending) -> bool:
        if score.from_function:
            return self.function is not None and self.function.batched
        return score.awaits_model

    def score_batch(self, scores: Sequence[Pending]) -> None:
        """The function gets these in one call, and works in the background. A model that is awaited works now."""
        if self.function:
            self.function.flush(score.from_function for score in scores if score.from_function)
        judged = [score for score in scores if score.awaits_model]
        if self.judge and judged:
            self._score_in_a_turn(self.judge, judged)
        elif self.model and judged:
            for score, value in zip(judged, self.model([score.sample for score in judged]), strict=True):
                score.sample = replace(score.sample, outcome=replace(Outcome.of(value), extras={}))
                score.awaits_model = False

    def sample_of(self, score: Pending) -> Sample:
        """For a score that is known. A failure raises, if the policy for its kind says so."""
        sample = score.sample
        outcome = sample.outcome
        if self.function and score.from_function:
            outcome = score.from_function.result()
            self._check_judge()  # also for a score: the function may have hidden the failure
            if outcome.failure:
                self.check_stop()  # a SIGTERM to every process may be the cause
            outcome = self.function.under_policy(sample.attempt, outcome)
        if self.config.reward.reward_manager.is_users:  # as in verl, the penalty is then the class's job
            return replace(sample, outcome=outcome)
        length = len(sample.completion.token_ids)
        return replace(sample, outcome=with_overlong_penalty(outcome, length, self.config.reward.reward_kwargs))

    def warn_of_failures(self, scores: Sequence[Pending]) -> None:
        """One warning for all of these, which are known."""
        outcomes = [(score.sample.attempt, score.from_function.result()) for score in scores if score.from_function]
        failures = [f"{attempt.origin}: {outcome.detail}" for attempt, outcome in outcomes if outcome.failure]
        if failures:
            message = "The reward failed for %d of %d responses, first on %s"
            log.warning(message, len(failures), len(outcomes), failures[0])
        if self.router:
            self.router.warn_of_failures()

    def cancel(self, scores: Sequence[Pending]) -> None:
        for score in scores:
            if score.from_function:
                score.from_function.cancel()

    def _score_in_a_turn(self, judge: JudgeEngines, scores: Sequence[Pending]) -> None:
        """The calls start only when the judge is awake, so that their time limits are fair."""
        assert self.function is not None

        def is_done() -> bool:
            self.check_stop()
            while waiting and waiting[-1].done():
                waiting.pop()
            return not waiting

        with judge.turn():
            futures = [self.function.submit(score.sample.attempt) for score in scores]
            self.function.flush(futures)
            waiting = list(futures)
            try:
                judge.serve_until(is_done)
            finally:
                for future in waiting:
                    future.cancel()
        for score, future in zip(scores, futures, strict=True):
            score.from_function = future
            score.awaits_model = False

    def _check_judge(self) -> None:
        if self.judge:
            self.judge.check()
        if self.router:
            self.router.check()
