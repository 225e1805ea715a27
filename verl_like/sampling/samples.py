"""A scored response."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from verl_like.agents.episode import Episode, sequences_in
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


def sequences_of(samples: Sequence[Sample]) -> list[Sample]:
    """One for each row of their batch: an episode has a row for each of its sequences."""
    rows = []
    for sample in samples:
        *earlier, _ = sequences_in(sample.completion)
        rows += [replace(sample, completion=sequence) for sequence in earlier]
        rows.append(sample)
    return rows


def common_start(sequences: Sequence[np.ndarray]) -> np.ndarray:
    shared = min(sequences, key=len)
    for ids in sequences:
        differences = np.flatnonzero(ids[: len(shared)] != shared)
        if len(differences):
            shared = shared[: differences[0]]
    return shared
