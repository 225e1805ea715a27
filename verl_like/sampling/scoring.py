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
from verl_like.rollout.engine import Completion
from verl_like.sampling.attempts import Attempts
from verl_like.sampling.samples import Sample


@dataclass
class Pending:
    sample: Sample  # its outcome stands, unless one of the two below gives another
    from_function: Future[Outcome] | None = None
    for_model: bool = False


@dataclass
class Scoring:
    """A reward model scores training, and validation too if there is no function."""

    config: Config
    tokenizer: Tokenizer
    function: RewardPool | None
    model: Callable[[Sequence[Sample]], list[float]] | None
    check_stop: Callable[[], None]

    def __post_init__(self) -> None:
        self._attempts = Attempts(self.config, self.tokenizer, self.function)

    def submit(self, prompt: Prompt, group: int, completion: Completion, validating: bool) -> Pending:
        sample = Sample(prompt, group, completion, self._attempts.of(prompt, completion), Outcome())
        if isinstance(completion, Episode) and completion.reward is not None:
            return Pending(replace(sample, outcome=Outcome.of(completion.reward)))
        if not len(completion.token_ids):
            return Pending(sample)
        if self.function and (validating or not self.model):
            return Pending(sample, self.function.submit(sample.attempt))
        return Pending(sample, for_model=True)

    def known(self, group: Sequence[Pending | None]) -> list[Sample] | None:
        """The samples, if all have ended and have their scores by now."""
        samples = []
        for each in group:
            if each is None or each.for_model or (each.from_function and not each.from_function.done()):
                return None
            outcome = each.sample.outcome
            if each.from_function and self.function:
                if each.from_function.result().failure:
                    self.check_stop()  # a SIGTERM to every process may be the cause
                outcome = self.function.under_policy(each.sample.attempt, each.from_function.result())
            samples.append(self._scored(each.sample, outcome))
        return samples

    def drop(self, surplus: Sequence[Pending]) -> None:
        for each in surplus:
            if each.from_function:
                each.from_function.cancel()

    def collect(self, pending: Sequence[Pending]) -> list[Sample]:
        outcomes = {index: each.sample.outcome for index, each in enumerate(pending)}
        asked = {i: (each.sample.attempt, each.from_function) for i, each in enumerate(pending) if each.from_function}
        if self.function:
            outcomes.update(zip(asked, self.function.collect(list(asked.values()), self.check_stop), strict=True))
        if self.model and (judged := {index: each.sample for index, each in enumerate(pending) if each.for_model}):
            for index, score in zip(judged, self.model(list(judged.values())), strict=True):
                outcomes[index] = replace(Outcome.of(score), extras={})
        return [self._scored(each.sample, outcomes[index]) for index, each in enumerate(pending)]

    def _scored(self, sample: Sample, outcome: Outcome) -> Sample:
        length = len(sample.completion.token_ids)
        return replace(sample, outcome=with_overlong_penalty(outcome, length, self.config.reward.reward_kwargs))
