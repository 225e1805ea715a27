"""Episodes of several sequences. To the models, each sequence is a sample. To the algorithms, an episode is one.

The sequences of an episode are adjacent samples, and have the same number in the column `episodes`. A batch lacks
that column if each of its episodes has one sequence. Columns such as `scores` have the episode's value on each
of its sequences.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from verl_like.batch import Batch, offsets_of

EPISODES = "episodes"


def sequence_counts(batch: Batch) -> Tensor:
    """[E]: how many samples each episode has."""
    if EPISODES not in batch:
        return torch.ones(len(batch), dtype=torch.int64)
    return batch.samples[EPISODES].unique_consecutive(return_counts=True)[1]


def first_sequences(batch: Batch) -> Tensor:
    """[E]: the index of each episode's first sample."""
    return offsets_of(sequence_counts(batch))[:-1]


def episode_of_sample(batch: Batch) -> Tensor:
    """[N]: an index into the batch's episodes."""
    return torch.repeat_interleave(sequence_counts(batch))


def episode_sums(batch: Batch, per_sample: Tensor) -> Tensor:
    """[N] to [E]."""
    if EPISODES not in batch:
        return per_sample
    sums = per_sample.new_zeros(len(sequence_counts(batch)))
    return sums.index_add_(0, episode_of_sample(batch), per_sample)


def by_episode(batch: Batch) -> Batch:
    """One sample for each episode, which has the tokens of its sequences in a row. No model must be run on it."""
    samples = batch.samples.exclude(EPISODES)[first_sequences(batch)]
    samples["lengths"] = episode_sums(batch, batch.lengths)
    return replace(batch.joined(), samples=samples, extras={}, reply_pictures=())


def with_columns_of(batch: Batch, episodes: Batch, token_columns: Iterable[str]) -> Batch:
    """The way back from `by_episode`: with those of `token_columns` that exist, and with any new sample columns."""
    tokens = {name: batch.rows_of(episodes.column(name)) for name in token_columns if name in episodes}
    index = episode_of_sample(batch)
    samples = {name: column[index] for name, column in episodes.samples.items() if name not in batch}
    return batch.with_tokens(**tokens).with_samples(**samples)
