"""Episodes of several sequences, and rewards on their turns, in the driver's share of a step."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from test_driver import BUILT_IN, USERS

from support.local_steps import SHARES, local_step, random_samples
from verl_like.agents.episode import Episode
from verl_like.algorithms.advantages import with_advantages
from verl_like.algorithms.returns import reward_column
from verl_like.config.algorithm import AlgorithmConfig
from verl_like.data.order import Position
from verl_like.rewards.outcome import Outcome
from verl_like.rollout.messages import Drawn, VersionSpan
from verl_like.sampling.batches import deferred_batch_of, fresh_tokens
from verl_like.sampling.stored_queue import StoredGroup, StoredQueue

AGGREGATIONS = {
    mode: {"A.actor.loss_agg_mode": mode}
    for mode in ("token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
}
SETTINGS = BUILT_IN | USERS | AGGREGATIONS
del SETTINGS["optimal_token_baseline"]  # its positions also count the untrained tokens, of which a cut adds some
COMPARED = ("advantages", "returns", "loss_weights", "policy_weights", "mean_weights", "rollout_weights", "selected")


def cut_up(sample, generator):
    """The same trained tokens in up to three sequences, each with a prompt of its own."""
    episode = sample.completion
    if not isinstance(episode, Episode) or episode.mask.sum() < 2:
        return sample
    places = np.flatnonzero(episode.mask)[1:]
    cuts = sorted(set(generator.choice(places, generator.integers(3))))
    sequences = []
    for start, end in pairwise([0, *cuts, None]):
        prompt_ids = np.append(episode.prompt_ids, [200] * start).astype(np.int32)
        tokens = {name: getattr(episode, name)[start:end] for name in ("token_ids", "log_probs", "mask")}
        sequences.append(replace(episode, prompt_ids=prompt_ids, **tokens))
    return replace(sample, completion=replace(sequences[-1], earlier=tuple(sequences[:-1])))


def sums_by_token_id(batches):
    """For each update and column. The made-up models look at nothing but a token's id."""
    updates = []
    for first in range(0, len(batches), SHARES):
        sums = {}
        for batch in batches[first : first + SHARES]:
            for name in set(COMPARED).intersection(batch.tokens.keys()):
                values = batch.tokens[name][batch.mask].double()
                sums[name] = sums.get(name, 0) + np.bincount(batch.response_ids[batch.mask], values, 100)
        updates.append(sums)
    return updates


@pytest.mark.parametrize("name", SETTINGS)
def test_cutting_episodes_into_sequences_changes_no_advantage_and_no_weight(name):
    whole = random_samples(3, episodes=True)
    generator = np.random.default_rng(0)
    cut = [cut_up(sample, generator) for sample in whole]

    expected_metrics, expected = local_step(whole, SETTINGS[name])
    metrics, found = local_step(cut, SETTINGS[name])

    assert metrics["num_sequences/max"] == 3
    for update, expected_update in zip(sums_by_token_id(found), sums_by_token_id(expected), strict=True):
        assert "loss_weights" in update
        assert update.keys() == expected_update.keys()
        for column, sums in update.items():
            assert sums == pytest.approx(expected_update[column], abs=1e-5), column
    for metric, value in expected_metrics.items():
        if metric.startswith(("critic/", "rollout_corr/", "reward/", "actor/reward_kl", "num_turns/")):
            assert metrics[metric] == pytest.approx(value, abs=1e-5), metric


def sequence(mask, turn_rewards=None, earlier=()):
    ids = np.arange(len(mask), dtype=np.int32)
    rewards = None if turn_rewards is None else np.array(turn_rewards, np.float32)
    prompt_ids = np.array([1], np.int32)
    episode = Episode(0, ids, None, "stop", prompt_ids, np.array(mask, bool), 1, None, {}, [])
    return replace(episode, earlier=tuple(earlier), turn_rewards=rewards)


def sample_of(episode, score, versions=()):
    return replace(random_samples(0)[0], completion=episode, outcome=Outcome(score), versions=versions)


def with_rewards(samples):
    batch = deferred_batch_of(samples)
    return batch.with_tokens(rewards=reward_column(batch))


def test_turn_rewards_stay_on_their_turns_and_the_rest_of_the_score_comes_last():
    first = sequence([1, 1, 0, 1], [0, 1, 0, 2])
    samples = [sample_of(sequence([1, 1, 0], earlier=[first]), 10), sample_of(sequence([1, 1]), 4)]
    batch = with_rewards(samples)
    assert batch.rewards.tolist() == [0, 1, 0, 2, 0, 7, 0, 0, 4]

    without_critic = batch.with_tokens(values=torch.zeros(batch.num_tokens))
    returns = with_advantages(without_critic, AlgorithmConfig(adv_estimator="gae", gamma=0.5)).returns
    assert returns.tolist() == [1.4375, 2.875, 0, 3.75, 3.5, 7, 0, 2, 4]


def test_equal_scores_tie_however_they_are_spread_over_the_turns():
    samples = [sample_of(sequence([1, 1, 1], turns), 0.3) for turns in ([0.1, 0.2, 0], [0.7, -0.4, 0], [0, 0, 0.3])]
    batch = with_advantages(with_rewards(samples), AlgorithmConfig(adv_estimator="grpo"))
    assert not batch.advantages.any()


def test_versions_run_on_from_one_sequence_into_the_next():
    episode = sequence([1, 0, 1], earlier=[sequence([0, 1, 1])])
    samples = [sample_of(episode, 1, (VersionSpan(0, 1), VersionSpan(1, 2), VersionSpan(0, 1)))]
    fresh = fresh_tokens(samples, deferred_batch_of(samples), version=1)
    assert [row.tolist() for row in fresh.arrays] == [[False, False, True], [True, False, False]]


def test_a_checkpoint_holds_every_sequence():
    episode = replace(sequence([1, 0], earlier=[sequence([1], [0.5])]), reward={"score": 1.0})
    queue = StoredQueue(Position(), [StoredGroup(0, Position(), 0, [Drawn(episode)])], [])
    (drawn,) = StoredQueue.from_bytes(queue.to_bytes()).groups[0].responses
    (earlier,) = drawn.completion.earlier
    assert drawn.completion.reward == {"score": 1.0}
    assert drawn.completion.mask.tolist() == [True, False]
    assert earlier.turn_rewards.tolist() == [0.5]
