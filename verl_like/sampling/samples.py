"""A scored response."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from verl_like.agents.episode import Episode
from verl_like.data.prompts import Prompt
from verl_like.rewards.outcome import Attempt, Outcome
from verl_like.rollout.engine import Completion
from verl_like.rollout.messages import VersionSpan


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    group: int  # equal for the responses to one prompt, and for no others in a step
    completion: Completion
    attempt: Attempt
    outcome: Outcome
    versions: tuple[VersionSpan, ...] = ()  # of the weights that drew its sampled tokens, in their order

    @property
    def prompt_ids(self) -> np.ndarray:
        """An agent loop may have built its own."""
        return self.completion.prompt_ids if isinstance(self.completion, Episode) else self.prompt.ids


def groups_of(samples: Sequence[Sample]) -> list[list[Sample]]:
    return [list(members) for _, members in groupby(samples, lambda sample: sample.group)]


def common_start(sequences: Sequence[np.ndarray]) -> np.ndarray:
    shared = min(sequences, key=len)
    for ids in sequences:
        differences = np.flatnonzero(ids[: len(shared)] != shared)
        if len(differences):
            shared = shared[: differences[0]]
    return shared
