"""A step's responses as one batch."""

from collections.abc import Sequence

import numpy as np
import torch

from verl_like.agents.episode import Episode
from verl_like.batch import Batch
from verl_like.deferred import Rows
from verl_like.errors import RunError
from verl_like.sampling.samples import Sample, common_start, groups_of


def batch_of(samples: Sequence[Sample], extras: Sequence[str] = ()) -> Batch:
    """A response without a score stays in the batch, with no trained token. `extras` become `reward/NAME` columns."""
    return deferred_batch_of(samples, extras).joined()


def deferred_batch_of(samples: Sequence[Sample], extras: Sequence[str] = ()) -> Batch:
    """Like `batch_of`, but the tokens stay in the samples' own arrays."""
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
    images = [members[0].prompt.images for members in groups]
    return batch.with_pictures([of_prompt.pictures if of_prompt else () for of_prompt in images])


def fresh_tokens(samples: Sequence[Sample], batch: Batch, version: int) -> Rows:
    """A column for the batch of `samples`: whether the weights of this `version` drew a trained token."""
    masks = batch.rows("mask").arrays
    return Rows([_fresh_tokens(sample, mask, version) for sample, mask in zip(samples, masks, strict=True)], np.bool_)


def _fresh_tokens(sample: Sample, mask: np.ndarray, version: int) -> np.ndarray:
    is_fresh = [span.version == version for span in sample.versions]
    if all(is_fresh):
        return mask
    fresh = np.zeros_like(mask)
    lengths = [span.tokens for span in sample.versions]
    if sum(lengths) == np.count_nonzero(mask):  # a user's agent loop may have masked out tokens that were sampled
        fresh[mask] = np.repeat(is_fresh, lengths)
    return fresh


def _shared_prompt(group: list[Sample]) -> np.ndarray:
    """An agent loop may build another prompt for each episode. The group's prompt is what they all begin with."""
    prompts = [sample.completion.prompt_ids for sample in group if isinstance(sample.completion, Episode)]
    if not prompts:
        return group[0].prompt.ids
    shared = common_start(prompts)
    if not len(shared):
        raise RunError(f"{group[0].prompt.record}: the agent loop's prompts for this row share no first token.")
    return shared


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


def _at_end(values: np.ndarray, background: np.ndarray) -> np.ndarray:
    """`background`, with `values` in place of its last entries."""
    values = np.asarray(values, background.dtype)
    if len(values) == len(background):
        return values
    return np.concatenate([background[: len(background) - len(values)], values])
