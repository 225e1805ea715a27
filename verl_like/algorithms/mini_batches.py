"""Which samples each optimizer update sees. This is fixed before placement, so no layout can change it."""

from collections.abc import Iterator

import numpy as np
import torch

from verl_like.algorithms.aggregation import loss_weights
from verl_like.batch import Batch
from verl_like.config.roles import LearnerConfig


def mini_batches(batch: Batch, config: LearnerConfig, seed: tuple[int, ...]) -> Iterator[Batch]:
    """Whole groups with their loss weights, for every epoch. The last of an epoch may be smaller."""
    assert config.ppo_epochs and config.ppo_mini_batch_size and config.loss_agg_mode and config.loss_scale_factor
    generator = np.random.default_rng(seed)
    for _ in range(config.ppo_epochs):
        order = generator.permutation(batch.num_groups) if config.shuffle else np.arange(batch.num_groups)
        membership = torch.from_numpy(order)[batch.groups] // config.ppo_mini_batch_size
        for index in range(int(membership.max()) + 1):
            mini = batch.select((membership == index) & (batch.policy_lengths > 0))
            if len(mini):
                yield mini.with_tokens(
                    loss_weights=loss_weights(mini, config.loss_agg_mode, config.loss_scale_factor),
                    mean_weights=loss_weights(mini, "token-mean"),
                )


def without_zero_advantages(mini_batch: Batch) -> Batch:
    """Drop the responses that have no gradient. The others keep their weights, and so the denominators."""
    return mini_batch.select(mini_batch.sum_per_sample(mini_batch.advantages.abs()) != 0)
