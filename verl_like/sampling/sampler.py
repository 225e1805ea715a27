"""From prompts to scored responses. Each response is scored as soon as it ends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from verl_like.agents.episode import Task
from verl_like.agents.registry import Agents
from verl_like.config import Config
from verl_like.controller import WorkerGroup
from verl_like.data.prompts import Prompt, Prompts
from verl_like.rollout.engine import Completion, Request, Sampling, seeds_of
from verl_like.sampling.idle_steps import IdleSteps, why_unscored
from verl_like.sampling.samples import Sample
from verl_like.sampling.scoring import Pending, Scoring
from verl_like.tracking.timings import Timings

CHECKED_SAMPLES = 16  # per step, whose engine log-probs are compared with the trainer's
TRAINING, VALIDATION, BASELINE = range(3)  # separate streams of random draws


@dataclass(frozen=True)
class Wanted:
    """Generation may stop once this many groups, in data order, are known to survive."""

    groups: int
    survives: Callable[[Sequence[Sample]], bool]


@dataclass
class Sampler:
    config: Config
    rollout: WorkerGroup
    scoring: Scoring
    agents: Agents | None

    def __post_init__(self) -> None:
        self._unscored = IdleSteps(self.config.trainer)

    def sample(
        self,
        data: Prompts,
        rows: Sequence[int],
        step: int,
        timed: Timings,
        purpose: int = TRAINING,
        round_number: int = 0,
        wanted: Wanted | None = None,
    ) -> list[Sample]:
        """The samples of each row in turn. With `wanted`, those of the last rows may be missing."""
        prompts = [_loaded(data[row]) for row in rows]
        groups = [round_number * len(data) + row for row in rows]
        requests = self._requests(prompts, groups, step, purpose)
        n, count = len(requests) // len(rows), len(requests)
        enough = math.ceil(count * (1 - self.config.rollout.over_sample_rate * (purpose == TRAINING)))
        pending: dict[int, Pending] = {}

        def submit(completion: Completion) -> None:
            place = completion.id // n
            pending[completion.id] = self.scoring.submit(
                prompts[place], groups[place], completion, purpose == VALIDATION
            )

        with timed("update_weights"):
            self.rollout.sync()
        with timed("gen"):
            settled, surviving, cancelled = 0, 0, False
            for ended in (self.rollout.run_episodes if self.agents else self.rollout.generate)(requests):
                for completion in ended[: 0 if cancelled else enough - len(pending)]:
                    submit(completion)
                while wanted and surviving < wanted.groups and settled < count:
                    if (group := self.scoring.known([pending.get(i) for i in range(settled, settled + n)])) is None:
                        break
                    settled, surviving = settled + n, surviving + wanted.survives(group)
                if wanted and surviving == wanted.groups:
                    count = settled
                if not cancelled and (count < len(requests) or len(pending) == enough < count):
                    cancelled = True
                    self.rollout.cancel()
        with timed("reward"):
            for index in range(count):
                if index not in pending:
                    submit(Completion(index, np.empty(0, np.int32), None, "abort"))
            self.scoring.drop([found for index, found in pending.items() if index >= count])
            samples = self.scoring.collect([pending[index] for index in range(count)])
        if purpose == TRAINING:
            self._unscored.record(step, why_unscored(samples))
        return samples

    def _requests(self, prompts: list[Prompt], groups: list[int], step: int, purpose: int) -> list[Request]:
        rollout, limit = self.config.rollout, self.config.data.max_response_length
        greedy = rollout.greedy
        settings = {TRAINING: rollout, VALIDATION: rollout.val_kwargs, BASELINE: greedy}[purpose]
        sampling = Sampling.of(settings, rollout.ignore_eos)
        requests: list[Request] = []
        checked = self._checked(len(prompts) * settings.n, step) if purpose == TRAINING else ()
        for prompt, group in zip(prompts, groups, strict=True):
            kind: Any = Request
            if self.agents:
                kind = partial(Task, agent=self.agents.name_for(prompt.record), row=self.agents.row_of(prompt))
            for seed in seeds_of((rollout.seed, purpose, step, group), settings.n):
                index = len(requests)
                requests.append(kind(index, prompt.ids, limit, sampling, seed, index in checked, prompt.images))
        return requests

    def _checked(self, count: int, step: int) -> range:
        """Spread over the batch, and moving with the step, so that every engine has its turn."""
        everywhere = self.config.rollout.calculate_log_probs or self.config.algorithm.rollout_correction.on
        stride = 1 if everywhere else max(1, count // CHECKED_SAMPLES)
        return range(step % stride, count, stride)


def _loaded(prompt: Prompt) -> Prompt:
    try:
        return replace(prompt, images=prompt.images.loaded()) if prompt.images else prompt
    except OSError as error:
        raise prompt.record.error(f"an image can no longer be read: {error}.") from None
