"""A step's responses as one batch."""

from collections.abc import Sequence

import numpy as np
import torch

from verl_like.agents.episode import Episode, sequences_in
from verl_like.batch import Batch
from verl_like.deferred import Rows
from verl_like.images import EncodedImage
from verl_like.rollout.extras import with_extras
from verl_like.sampling.samples import Sample, common_start, groups_of, sequences_of


def batch_of(samples: Sequence[Sample], extras: Sequence[str] = ()) -> Batch:
    """A response without a score stays in the batch, with no trained token. `extras` become `reward/NAME` columns."""
    return deferred_batch_of(samples, extras).joined()


def deferred_batch_of(samples: Sequence[Sample], extras: Sequence[str] = ()) -> Batch:
    """Like `batch_of`, but the tokens stay in the samples' own arrays."""
    rows = sequences_of(samples)
    batch = _batch_of_sequences(rows, extras)
    if len(rows) > len(samples):
        sequence_counts = torch.tensor([len(sequences_in(sample.completion)) for sample in samples])
        batch = batch.with_samples(episodes=torch.repeat_interleave(sequence_counts))
    return batch


def _batch_of_sequences(samples: Sequence[Sample], extras: Sequence[str]) -> Batch:
    groups = groups_of(samples)
    prompts = [_shared_prompt(members) for members in groups]
    group_of_sample = [group for group, members in enumerate(groups) for _ in members]
    responses = [_response(sample, prompts[group]) for sample, group in zip(samples, group_of_sample, strict=True)]
    batch = Batch.deferred_from_lists(prompts, group_of_sample, responses)

    columns = {"scores": [sample.outcome.score or 0.0 for sample in samples]}
    for name in extras:
        values = [sample.outcome.extras.get(name) for sample in samples]
        columns[f"reward/{name}"] = [value if isinstance(value, int | float) else np.nan for value in values]
    batch = batch.with_samples(**{name: torch.tensor(column, dtype=torch.float64) for name, column in columns.items()})

    lengths = batch.lengths.tolist()
    batch = batch.with_tokens(mask=_masks(samples, lengths), rollout_log_probs=_log_probs(samples, lengths))
    batch = _with_turn_rewards(batch, samples)
    batch = with_extras(batch, [sample.completion for sample in samples])
    batch = batch.with_reply_pictures([_added_images(sample) for sample in samples])
    images = [members[0].prompt.images for members in groups]
    return batch.with_pictures([of_prompt.pictures if of_prompt else () for of_prompt in images])


def fresh_tokens(samples: Sequence[Sample], batch: Batch, version: int) -> Rows:
    """A column for the batch of `samples`: whether the weights of this `version` drew a trained token."""
    masks = iter(batch.rows("mask").arrays)
    arrays = []
    for sample in samples:
        own_masks = [next(masks) for _ in sequences_in(sample.completion)]
        arrays += _fresh_tokens(sample, own_masks, version)
    return Rows(arrays, np.bool_)


def _fresh_tokens(sample: Sample, masks: list[np.ndarray], version: int) -> list[np.ndarray]:
    """For each of its sequences."""
    is_fresh = [span.version == version for span in sample.versions]
    if all(is_fresh):
        return masks
    mask = np.concatenate(masks)
    fresh = np.zeros_like(mask)
    lengths = [span.tokens for span in sample.versions]
    if sum(lengths) == np.count_nonzero(mask):  # a user's agent loop may have masked out tokens that were sampled
        fresh[mask] = np.repeat(is_fresh, lengths)
    ends = np.cumsum([len(of_sequence) for of_sequence in masks])
    return np.split(fresh, ends[:-1])


def _shared_prompt(group: list[Sample]) -> np.ndarray:
    """An agent loop may build another prompt for each episode. The group's is what they all begin with, if anything."""
    prompts = [sample.completion.prompt_ids for sample in group if isinstance(sample.completion, Episode)]
    if not prompts:
        return group[0].prompt.ids
    shared = common_start(prompts)
    for sample in group:
        if isinstance(sample.completion, Episode) and sample.completion.images:
            shared = shared[: sample.completion.images_start]  # other images may have the same tokens
    return shared


def _added_images(sample: Sample) -> tuple[EncodedImage, ...]:
    return sample.completion.images if isinstance(sample.completion, Episode) else ()


def _response(sample: Sample, shared_prompt: np.ndarray) -> np.ndarray:
    """What an episode's prompt has beyond the shared one joins its response, untrained."""
    completion = sample.completion
    if isinstance(completion, Episode) and len(completion.prompt_ids) > len(shared_prompt):
        return np.concatenate([completion.prompt_ids[len(shared_prompt) :], completion.token_ids])
    return completion.token_ids


def _masks(samples: Sequence[Sample], lengths: list[int]) -> Rows:
    all_trained = Rows.filled(lengths, True, np.bool_).arrays
    none_trained = Rows.filled(lengths, False, np.bool_).arrays
    masks = []
    for index, sample in enumerate(samples):
        if sample.outcome.score is None:
            masks.append(none_trained[index])
        elif isinstance(sample.completion, Episode):
            masks.append(_at_end(sample.completion.mask, none_trained[index]))
        else:
            masks.append(all_trained[index])
    return Rows(masks, np.bool_)


def _log_probs(samples: Sequence[Sample], lengths: list[int]) -> Rows:
    arrays = []
    for sample, unknown in zip(samples, Rows.filled(lengths, np.nan).arrays, strict=True):
        given = sample.completion.log_probs
        arrays.append(unknown if given is None else _at_end(given, unknown))
    return Rows(arrays)


def _with_turn_rewards(batch: Batch, samples: Sequence[Sample]) -> Batch:
    """The column exists only if an episode has any."""
    given = [sample.completion.turn_rewards if isinstance(sample.completion, Episode) else None for sample in samples]
    if all(rewards is None for rewards in given):
        return batch
    arrays = []
    for rewards, zeros in zip(given, Rows.filled(batch.lengths.tolist(), 0.0).arrays, strict=True):
        arrays.append(zeros if rewards is None else _at_end(rewards, zeros))
    return batch.with_tokens(turn_rewards=Rows(arrays))


def _at_end(values: np.ndarray, background: np.ndarray) -> np.ndarray:
    """`background`, with `values` in place of its last entries."""
    values = np.asarray(values, background.dtype)
    if len(values) == len(background):
        return values
    return np.concatenate([background[: len(background) - len(values)], values])
