"""The responses to one prompt, from their requests to their scores."""

import itertools
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from verl_like.agents.episode import Task
from verl_like.agents.registry import Agents
from verl_like.config import Config
from verl_like.config.rollout import SamplingConfig
from verl_like.data.order import Position
from verl_like.data.prompts import Prompt
from verl_like.rollout.engine import Request, seeds_of
from verl_like.rollout.messages import Drawn
from verl_like.rollout.sampling import Sampling
from verl_like.sampling.samples import Sample
from verl_like.sampling.scoring import Pending

CHECKED_SAMPLES = 16  # per step, whose engine log-probs are compared with the trainer's


class Purpose(IntEnum):
    """Each has its own stream of random draws."""

    TRAINING = 0
    VALIDATION = 1
    BASELINE = 2


@dataclass(eq=False)
class Response:
    request: Request
    drawn: Drawn | None = None  # so far
    score: Pending | None = None  # from when it has ended

    @property
    def remaining_request(self) -> Request:
        return self.drawn.resuming(self.request) if self.drawn else self.request


@dataclass(eq=False)
class Group:
    id: int
    prompt: Prompt
    purpose: Purpose
    responses: list[Response]
    ended: int = 0  # responses
    awaits_batch: bool = False  # its scores come from a reward that takes whole batches, and has not been given it
    samples: list[Sample] | None = None  # once all have their scores
    scores_differ: bool | None = None  # once a filter has looked

    @property
    def has_ended(self) -> bool:
        return self.ended == len(self.responses)

    @property
    def scores(self) -> list[Pending]:
        return [response.score for response in self.responses if response.score]


@dataclass(frozen=True)
class TrainingGroups:
    """What a step trains on."""

    groups: list[Group]
    position: Position  # in the data: every row before it has been dealt with
    metrics: dict[str, float]

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group.samples or ()]


class GroupMaker:
    """Every request gets an id of its own. Ids grow, so older requests sort first."""

    def __init__(self, config: Config, agents: Agents | None) -> None:
        self._config = config
        self._agents = agents
        self._ids = itertools.count()

    def make(self, prompt: Prompt, group_id: int, purpose: Purpose, step: int, place: int = 0) -> Group:
        """The draws follow from `group_id`, `purpose` and `step`. `place` is the group's within its round."""
        rollout = self._config.rollout
        settings = self._settings(purpose)
        sampling = Sampling.of(settings, rollout.ignore_eos)
        prompt = _with_loaded_images(prompt)
        task_fields: dict[str, Any] = {}
        if self._agents:
            prompt = self._agents.as_given_to_its_loop(prompt)
            task_fields = {"agent": self._agents.name_for(prompt.record), "row": self._agents.row_of(prompt)}

        responses = []
        for number, seed in enumerate(seeds_of((rollout.seed, purpose, step, group_id), settings.n)):
            request = Request(
                id=next(self._ids),
                prompt_ids=prompt.ids,
                max_tokens=self._config.data.max_response_length,
                sampling=sampling,
                seed=seed,
                log_probs=purpose == Purpose.TRAINING and self._is_checked(place * settings.n + number, step),
                images=prompt.images,
            )
            if task_fields:
                request = Task(**vars(request), **task_fields)
            responses.append(Response(request))
        return Group(group_id, prompt, purpose, responses)

    def _settings(self, purpose: Purpose) -> SamplingConfig:
        rollout = self._config.rollout
        if purpose == Purpose.VALIDATION:
            return rollout.val_kwargs
        if purpose == Purpose.BASELINE:
            return rollout.greedy
        return rollout

    def _is_checked(self, index: int, step: int) -> bool:
        """The checked responses are spread over the round, and move with the step, so every engine has its turn."""
        config = self._config
        if config.rollout.calculate_log_probs or config.algorithm.rollout_correction.on or config.trainer.v1.is_async:
            return True
        stride = max(1, config.prompts_per_round * config.rollout.n // CHECKED_SAMPLES)
        return index % stride == step % stride


def _with_loaded_images(prompt: Prompt) -> Prompt:
    try:
        return replace(prompt, images=prompt.images.loaded()) if prompt.images else prompt
    except OSError as error:
        raise prompt.record.error(f"an image can no longer be read: {error}.") from None
