"""The tokens whose log-prob a repetition penalty changes in a way that the trainer cannot check."""

import numpy as np
import torch
from torch import Tensor

from verl_like.batch import Batch


def repeated_tokens(batch: Batch) -> Tensor:
    """[T]: true on each response token that its prompt, or an earlier part of its response, already has."""
    repeated = torch.ones(batch.num_tokens, dtype=torch.bool)
    prompts = batch.prompts()
    responses = batch.split(batch.response_ids)
    for group, response, flags in zip(batch.groups.tolist(), responses, batch.split(repeated), strict=True):
        prompt = prompts[group]
        _, first_places = np.unique(torch.cat([prompt, response]).numpy(), return_index=True)
        flags[first_places[first_places >= len(prompt)] - len(prompt)] = False
    return repeated
