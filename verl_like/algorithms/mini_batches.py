"""Which samples each optimizer update sees. This is fixed before placement, so no layout can change it."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from verl_like.algorithms.aggregation import response_weights
from verl_like.algorithms.episodes import EPISODES, episode_sums, first_sequences, sequence_counts
from verl_like.algorithms.policy_losses import PER_RESPONSE
from verl_like.batch import Batch, spans
from verl_like.config.algorithm import PfPpoConfig
from verl_like.config.roles import ActorConfig, LearnerConfig
from verl_like.deferred import PerResponse


def mini_batches(batch: Batch, config: LearnerConfig, seed: tuple[int, ...]) -> Iterator[Batch]:
    """Whole groups with their loss weights, for every epoch. The last of an epoch may be smaller."""
    assert config.ppo_epochs and config.ppo_mini_batch_size
    if not len(batch):
        return
    generator = np.random.default_rng(seed)
    for _ in range(config.ppo_epochs):
        place_of_group = generator.permutation(batch.num_groups) if config.shuffle else np.arange(batch.num_groups)
        mini_batch_of_sample = torch.from_numpy(place_of_group)[batch.groups] // config.ppo_mini_batch_size
        for index in range(int(mini_batch_of_sample.max()) + 1):
            mini_batch = batch.select((mini_batch_of_sample == index) & (batch.policy_lengths > 0))
            if len(mini_batch):
                yield weighted(mini_batch, config)


def weighted(mini_batch: Batch, config: LearnerConfig) -> Batch:
    """With the columns that let any part of it compute its share of the loss."""
    assert config.loss_agg_mode and config.loss_scale_factor

    def weights(mode: str, scale: float = 1.0) -> PerResponse:
        return PerResponse(response_weights(mini_batch, mode, scale), Batch.spread)

    columns = {
        "loss_weights": weights(config.loss_agg_mode, config.loss_scale_factor),
        "mean_weights": weights("token-mean"),
        "starts": PerResponse(torch.ones(len(mini_batch), dtype=torch.bool), _on_first_tokens),
    }
    if isinstance(config, ActorConfig) and config.policy_loss.loss_mode in PER_RESPONSE:
        columns["policy_weights"] = weights("seq-mean-token-mean")
    return mini_batch.with_tokens(**columns)


def _on_first_tokens(batch: Batch, per_sample: Tensor) -> Tensor:
    has_token = batch.lengths > 0
    per_token = per_sample.new_zeros(batch.num_tokens)
    per_token[batch.offsets[:-1][has_token]] = per_sample[has_token]
    return per_token


def resampled(batch: Batch, config: PfPpoConfig, seed: tuple[int, ...]) -> Batch:
    """Policy filtration (Zhang et al., 2024): as many responses, drawn by their scores with replacement."""
    counted = (episode_sums(batch, batch.policy_lengths) > 0).nonzero()[:, 0]
    if not len(counted):
        return batch
    firsts = first_sequences(batch)
    scores = batch.scores[firsts[counted]].numpy()
    if config.reweight_method == "pow":
        chances = np.abs(scores) ** config.weight_pow + 1e-8
    elif config.reweight_method == "max_min":
        chances = (scores == scores.max()) | (scores == scores.min())
    else:
        chances = np.where(scores == scores.max(), 0.4, 0.1)
    drawn = np.random.default_rng(seed).choice(len(counted), len(counted), p=chances / chances.sum())
    episodes = counted[np.sort(drawn)]
    sequences = sequence_counts(batch)[episodes]
    batch = batch.select(spans(firsts[episodes], sequences))
    if EPISODES in batch:  # an episode that is drawn twice counts twice
        batch = batch.with_samples(episodes=torch.repeat_interleave(sequences))
    return batch


def without_zero_advantages(mini_batch: Batch) -> Batch:
    """Drop the responses that have no gradient. The others keep their weights, and so the denominators."""
    if "has_advantage" in mini_batch:
        return mini_batch.select(mini_batch.samples["has_advantage"])
    sizes = mini_batch.compute_per_sample(lambda part: part.sum_per_sample(part.advantages.abs()), "advantages")
    return mini_batch.select(sizes != 0)
