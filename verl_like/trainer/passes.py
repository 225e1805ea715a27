"""Forward passes over a step's batch, in calls of a bounded size.

A call's tokens and results pass through Ray's object store and the driver's memory all at once. A call of a
mini-batch's size keeps the ranks as busy as an update does.
"""

from collections.abc import Callable, Iterator

import numpy as np

from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.deferred import Rows
from verl_like.dispatch import Output
from verl_like.extras import KEPT_IDS, ROUTES

CALL_TOKENS = 2**22  # fewer are not worth a call of their own


def parts_for_calls(batch: Batch, config: Config) -> Iterator[Batch]:
    """With only what a forward pass may read."""
    return batch.keep((ROUTES, KEPT_IDS)).parts(CALL_TOKENS, config.actor.ppo_mini_batch_size or 1)


def column_from(forward: Callable[[Batch], Output], name: str, batch: Batch, config: Config) -> Rows:
    """The token column `name` that `forward` gives for the whole batch."""
    arrays: list[np.ndarray] = []
    for part in parts_for_calls(batch, config):
        arrays += part.rows_of(forward(part).tokens[name]).arrays
    return Rows(arrays)
