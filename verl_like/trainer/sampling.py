"""From prompts to scored responses. Each response is scored as soon as it ends."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch

from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.controller import WorkerGroup
from verl_like.data.prompts import Prompt, Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.rewards.outcome import Attempt, Outcome
from verl_like.rewards.pool import RewardPool
from verl_like.rollout.engine import Completion, Request, Sampling
from verl_like.tracking.timings import Timings

CHECKED_SAMPLES = 16  # per step, whose engine log-probs are compared with the trainer's
TRAINING, VALIDATION = 0, 1  # separate streams of random draws


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    row: int  # of the data set; it also tells the sample's group
    completion: Completion
    attempt: Attempt
    outcome: Outcome


class Sampler:
    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        rollout: WorkerGroup,
        rewards: RewardPool,
        check_stop: Callable[[], None],
    ) -> None:
        self._config, self._tokenizer, self._check_stop = config, tokenizer, check_stop
        self._rollout, self._rewards = rollout, rewards

    def sample(self, data: Prompts, rows: Sequence[int], step: int, purpose: int, timed: Timings) -> list[Sample]:
        """The samples of each row in turn."""
        rollout = self._config.rollout
        settings = rollout if purpose == TRAINING else rollout.val_kwargs
        prompts, n = [data[row] for row in rows], settings.n
        sampling, limit = Sampling.of(settings, rollout.ignore_eos), self._config.data.max_response_length
        seeds = np.concatenate([_seeds((rollout.seed, purpose, step, row), n) for row in rows]).tolist()
        checked = self._checked(len(seeds), step) if purpose == TRAINING else ()
        requests = [
            Request(i, prompts[i // n].ids, limit, sampling, seed, i in checked) for i, seed in enumerate(seeds)
        ]

        with timed("update_weights"):
            self._rollout.sync()
        completions: dict[int, Completion] = {}
        scoring: dict[int, tuple[Attempt, Future[Outcome]]] = {}
        with timed("gen"):
            for ended in self._rollout.generate(requests):
                for completion in ended:
                    attempt = self._attempt(prompts[completion.id // n], completion)
                    completions[completion.id], scoring[completion.id] = (
                        completion,
                        (attempt, self._rewards.submit(attempt)),
                    )
        with timed("reward"):
            outcomes = self._rewards.collect([scoring[i] for i in range(len(requests))], self._check_stop)
        return [
            Sample(prompts[i // n], rows[i // n], completions[i], scoring[i][0], found)
            for i, found in enumerate(outcomes)
        ]

    def _checked(self, count: int, step: int) -> range:
        """Spread over the batch, and moving with the step, so that every engine has its turn."""
        stride = 1 if self._config.rollout.calculate_log_probs else max(1, count // CHECKED_SAMPLES)
        return range(step % stride, count, stride)

    def _attempt(self, prompt: Prompt, completion: Completion) -> Attempt:
        ids = completion.token_ids.tolist()
        said = ids[:-1] if completion.finish_reason == "stop" else ids
        text = self._tokenizer.decode(said, special_tokens=not self._config.reward.skip_special_tokens)
        extra_info = prompt.extra_info | {
            "num_turns": 2,
            "rollout_reward_scores": {},
            "finish_reason": completion.finish_reason,
            "response_length": len(ids),
        }
        return Attempt(str(prompt.record), prompt.data_source, text, prompt.ground_truth, extra_info)


def _seeds(key: tuple[int, ...], count: int) -> np.ndarray:
    return np.random.SeedSequence(key).generate_state(count, np.uint64) >> np.uint64(1)


def batch_of(samples: Sequence[Sample]) -> Batch:
    """A response without a score stays in the batch, with no trained token."""
    prompts = {sample.row: sample.prompt.ids for sample in samples}
    places = {row: place for place, row in enumerate(prompts)}
    responses = [sample.completion.token_ids for sample in samples]
    batch = Batch.from_lists(list(prompts.values()), [places[sample.row] for sample in samples], responses)
    given = (sample.completion.log_probs for sample in samples)
    log_probs = [
        np.full(len(ids), np.nan, np.float32) if p is None else p for ids, p in zip(responses, given, strict=True)
    ]
    scored = torch.tensor([sample.outcome.score is not None for sample in samples])
    scores = torch.tensor([sample.outcome.score or 0.0 for sample in samples], dtype=torch.float64)
    return batch.with_samples(scores=scores).with_tokens(
        mask=scored[batch.sample_of_token], rollout_log_probs=torch.from_numpy(np.concatenate(log_probs))
    )
