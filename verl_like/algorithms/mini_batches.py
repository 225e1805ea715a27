"""Which samples each optimizer update sees. This is fixed before placement, so no layout can change it."""

from collections.abc import Iterator

import numpy as np
import torch

from verl_like.algorithms.aggregation import loss_weights
from verl_like.algorithms.policy_losses import PER_RESPONSE
from verl_like.batch import Batch
from verl_like.config.algorithm import PfPpoConfig
from verl_like.config.roles import ActorConfig, LearnerConfig


def mini_batches(batch: Batch, config: LearnerConfig, seed: tuple[int, ...]) -> Iterator[Batch]:
    """Whole groups with their loss weights, for every epoch. The last of an epoch may be smaller."""
    assert config.ppo_epochs and config.ppo_mini_batch_size
    if not len(batch):
        return
    generator = np.random.default_rng(seed)
    for _ in range(config.ppo_epochs):
        order = generator.permutation(batch.num_groups) if config.shuffle else np.arange(batch.num_groups)
        membership = torch.from_numpy(order)[batch.groups] // config.ppo_mini_batch_size
        for index in range(int(membership.max()) + 1):
            mini = batch.select((membership == index) & (batch.policy_lengths > 0))
            if len(mini):
                yield weighted(mini, config)


def weighted(mini_batch: Batch, config: LearnerConfig) -> Batch:
    """With the columns that let any part of it compute its share of the loss."""
    assert config.loss_agg_mode and config.loss_scale_factor
    columns = {
        "loss_weights": loss_weights(mini_batch, config.loss_agg_mode, config.loss_scale_factor),
        "mean_weights": loss_weights(mini_batch, "token-mean"),
        "starts": torch.arange(mini_batch.num_tokens) == mini_batch.offsets[mini_batch.sample_of_token],
    }
    if isinstance(config, ActorConfig) and config.policy_loss.loss_mode in PER_RESPONSE:
        columns["policy_weights"] = loss_weights(mini_batch, "seq-mean-token-mean")
    return mini_batch.with_tokens(**columns)


def resampled(batch: Batch, config: PfPpoConfig, seed: tuple[int, ...]) -> Batch:
    """Policy filtration (Zhang et al., 2024): as many responses, drawn by their scores with replacement."""
    counted = (batch.policy_lengths > 0).nonzero()[:, 0]
    if not len(counted):
        return batch
    scores = batch.scores[counted].numpy()
    weights = {
        "pow": np.abs(scores) ** config.weight_pow + 1e-8,
        "max_min": (scores == scores.max()) | (scores == scores.min()),
        "max_random": np.where(scores == scores.max(), 0.4, 0.1),
    }[config.reweight_method]
    drawn = np.random.default_rng(seed).choice(len(counted), len(counted), p=weights / weights.sum())
    return batch.select(counted[np.sort(drawn)])


def without_zero_advantages(mini_batch: Batch) -> Batch:
    """Drop the responses that have no gradient. The others keep their weights, and so the denominators."""
    return mini_batch.select(mini_batch.sum_per_sample(mini_batch.advantages.abs()) != 0)
