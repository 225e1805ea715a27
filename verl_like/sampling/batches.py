"""A step's responses as one batch."""

from collections.abc import Sequence

import numpy as np
import torch

from verl_like.agents.episode import Episode
from verl_like.batch import Batch
from verl_like.errors import RunError
from verl_like.sampling.samples import Sample, common_start, groups_of


def batch_of(samples: Sequence[Sample], extras: Sequence[str] = ()) -> Batch:
    """A response without a score stays in the batch, with no trained token. `extras` become `reward/NAME` columns."""
    groups = groups_of(samples)
    if any(isinstance(sample.completion, Episode) for sample in samples):
        batch = _of_episodes(groups)
    else:
        places = [place for place, members in enumerate(groups) for _ in members]
        responses = [sample.completion.token_ids for sample in samples]
        batch = Batch.from_lists([members[0].prompt.ids for members in groups], places, responses)

    log_probs = np.full(batch.num_tokens, np.nan, np.float32)
    for sample, end in zip(samples, batch.offsets[1:].tolist(), strict=True):
        if (given := sample.completion.log_probs) is not None:
            log_probs[end - len(given) : end] = given
    scored = torch.tensor([sample.outcome.score is not None for sample in samples])
    columns = {"scores": [sample.outcome.score or 0.0 for sample in samples]}
    for name in extras:
        values = (sample.outcome.extras.get(name) for sample in samples)
        columns[f"reward/{name}"] = [value if isinstance(value, int | float) else np.nan for value in values]
    pictures = [images.pictures if (images := members[0].prompt.images) else () for members in groups]
    return (
        batch.with_samples(**{name: torch.tensor(column, dtype=torch.float64) for name, column in columns.items()})
        .with_tokens(mask=batch.mask & scored[batch.sample_of_token], rollout_log_probs=torch.from_numpy(log_probs))
        .with_pictures(pictures)
    )


def _of_episodes(groups: list[list[Sample]]) -> Batch:
    """Where the prompts of a group differ, what they do not share joins each response, untrained."""
    prompts, responses, masks = [], [], []
    for members in groups:
        episodes = [sample.completion for sample in members if isinstance(sample.completion, Episode)]
        shared = common_start([episode.prompt_ids for episode in episodes] or [members[0].prompt.ids])
        if not len(shared):
            raise RunError(f"{members[0].prompt.record}: the agent loop's prompts for this row share no first token.")
        prompts.append(shared)
        for sample in members:
            if isinstance(ended := sample.completion, Episode):
                responses.append(np.concatenate([ended.prompt_ids[len(shared) :], ended.token_ids]))
                masks.append(np.pad(ended.mask, (len(ended.prompt_ids) - len(shared), 0)))
            else:  # aborted
                responses.append(ended.token_ids)
    batch = Batch.from_lists(prompts, [place for place, members in enumerate(groups) for _ in members], responses)
    return batch.with_tokens(mask=torch.from_numpy(np.concatenate(masks)))
