"""Who scores a response: the reward function, the reward model, or the agent loop itself."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from verl_like.agents.episode import Episode
from verl_like.config import Config
from verl_like.data.prompts import Prompt
from verl_like.data.tokenizer import Tokenizer
from verl_like.rewards.outcome import Outcome, with_overlong_penalty
from verl_like.rewards.pool import RewardPool
from verl_like.rollout.messages import Drawn
from verl_like.sampling.attempts import Attempts
from verl_like.sampling.episode_outcomes import EpisodeOutcomes
from verl_like.sampling.samples import Sample


@dataclass
class Pending:
    """A score on its way. The outcome in `sample` stands, unless one of the other two fields gives another."""

    sample: Sample
    from_function: Future[Outcome] | None = None
    awaits_model: bool = False

    @property
    def is_known(self) -> bool:
        return not self.awaits_model and (self.from_function is None or self.from_function.done())


@dataclass
class Scoring:
    """A reward model scores training, and validation too if there is no function."""

    config: Config
    tokenizer: Tokenizer
    function: RewardPool | None
    model: Callable[[Sequence[Sample]], list[float]] | None
    check_stop: Callable[[], None]
    scores_training: bool = True  # False gives every training response a score of 0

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
        if self.function and (validating or not self.model):
            return Pending(sample, self.function.submit(sample.attempt))
        return Pending(sample, awaits_model=True)

    def awaits_batch(self, score: Pending) -> bool:
        if score.from_function:
            return self.function is not None and self.function.batched
        return score.awaits_model

    def score_batch(self, scores: Sequence[Pending]) -> None:
        """The function gets these in one call, and works in the background. The model scores them now."""
        if self.function:
            self.function.flush(score.from_function for score in scores if score.from_function)
        judged = [score for score in scores if score.awaits_model]
        if self.model and judged:
            for score, value in zip(judged, self.model([score.sample for score in judged]), strict=True):
                score.sample = replace(score.sample, outcome=replace(Outcome.of(value), extras={}))
                score.awaits_model = False

    def sample_of(self, score: Pending) -> Sample:
        """For a score that is known. A failure raises, if the policy for its kind says so."""
        sample = score.sample
        outcome = sample.outcome
        if self.function and score.from_function:
            outcome = score.from_function.result()
            if outcome.failure:
                self.check_stop()  # a SIGTERM to every process may be the cause
            outcome = self.function.under_policy(sample.attempt, outcome)
        length = len(sample.completion.token_ids)
        return replace(sample, outcome=with_overlong_penalty(outcome, length, self.config.reward.reward_kwargs))

    def warn_of_failures(self, scores: Sequence[Pending]) -> None:
        """One warning for all of these, which are known."""
        if self.function:
            self.function.collect(
                [(score.sample.attempt, score.from_function) for score in scores if score.from_function]
            )

    def cancel(self, scores: Sequence[Pending]) -> None:
        for score in scores:
            if score.from_function:
                score.from_function.cancel()
