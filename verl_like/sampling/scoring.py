"""Who scores a response, and what they are shown of it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from verl_like.agents.episode import Episode
from verl_like.config import Config
from verl_like.data.prompts import Prompt
from verl_like.data.tokenizer import Tokenizer
from verl_like.rewards.outcome import Attempt, Outcome, plain, with_overlong_penalty
from verl_like.rewards.pool import RewardPool
from verl_like.rollout.engine import Completion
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
        self._stop_ids = frozenset(self.tokenizer.stop_ids)

    def submit(self, prompt: Prompt, group: int, completion: Completion, validating: bool) -> Pending:
        sample = Sample(prompt, group, completion, self._attempt(prompt, completion), Outcome())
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

    def _attempt(self, prompt: Prompt, completion: Completion) -> Attempt:
        reward, ids = self.config.reward, completion.token_ids
        stopped = completion.finish_reason == "stop" and len(ids) and int(ids[-1]) in self._stop_ids
        said = ids[:-1] if stopped else ids
        text = self.tokenizer.decode(said.tolist(), special_tokens=not reward.skip_special_tokens)
        added: dict[str, Any] = {"num_turns": 2, "rollout_reward_scores": {}}
        if isinstance(completion, Episode):
            own = self.tokenizer.decode(said[completion.mask[: len(said)]].tolist(), not reward.skip_special_tokens)
            added |= {"num_turns": completion.num_turns, "model_text": own} | plain(completion.extra_fields)
            text = text if reward.score_observations else own
        added |= {"finish_reason": completion.finish_reason, "response_length": len(ids)}
        attempt = Attempt(str(prompt.record), prompt.data_source, text, prompt.ground_truth, prompt.extra_info | added)
        if not self.function or self.function.style != "trl":
            return attempt
        answer = text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
        columns = {name: value for name, value in prompt.record.columns.items() if name != self.config.data.prompt_key}
        given = {"prompts": prompt.content, "completions": answer, "completion_ids": ids.tolist()}
        return replace(attempt, row={"ground_truth": prompt.ground_truth} | columns | given)
