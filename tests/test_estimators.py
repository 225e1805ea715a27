"""The further estimators, resampling and rollout correction, against worked examples and plain loops."""

import math

import pytest
import torch

from verl_like.algorithms.advantages import ESTIMATORS, token_rewards, with_advantages
from verl_like.algorithms.correction import corrected
from verl_like.algorithms.mini_batches import resampled
from verl_like.batch import Batch
from verl_like.config.algorithm import AlgorithmConfig, CorrectionConfig, PfPpoConfig
from verl_like.errors import RunError


def scored(scores, lengths=None, groups=None, **tokens):
    groups = groups or [0] * len(scores)
    batch = Batch.from_lists([[1]] * (groups[-1] + 1), groups, [[5] * n for n in lengths or [1] * len(scores)])
    batch = batch.with_samples(scores=torch.tensor(scores, dtype=torch.float64))
    batch = batch.with_tokens(**{name: torch.tensor(values) for name, values in tokens.items()})
    return batch.with_tokens(rewards=token_rewards(batch))


def advantages(batch, name, **settings):
    return with_advantages(batch, AlgorithmConfig(adv_estimator=name, **settings)).advantages.tolist()


@pytest.mark.parametrize("name", ["gae", "reinforce_plus_plus"])
def test_observations_are_no_time_steps(name):
    mask = [True, True, False, False, True, False]
    batch = scored([1], [6], mask=mask, values=[99.0 * (not trained) for trained in mask])
    found = with_advantages(batch, AlgorithmConfig(adv_estimator=name, gamma=0.5))
    assert found.returns.tolist() == [0.25, 0.5, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("name", "expected"), [("grpo", 0.7), ("rloo", 0.7), ("rloo_vectorized", 0), ("opo", 0.7), ("gpg", 0.7)]
)
def test_a_group_of_one(name, expected):
    assert advantages(scored([0.7]), name) == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize(
    "name", ["grpo_vectorized", "grpo_passk", "rloo", "opo", "gpg", "reinforce_plus_plus_baseline"]
)
def test_equal_rewards_give_exactly_nothing(name):
    assert set(advantages(scored([0.35] * 7, range(1, 8)), name)) == {0}


@pytest.mark.parametrize("name", sorted(ESTIMATORS))
def test_an_empty_response_changes_no_estimate(name):
    def estimate(scores, lengths):
        count = sum(lengths)
        batch = scored(
            scores, lengths, values=[0.1] * count, old_log_probs=[-1.0] * count, sum_pi_squared=[0.3] * count
        )
        batch = batch.with_samples(greedy_scores=torch.full([len(scores)], 0.5), **{"reward/a": batch.scores})
        return advantages(batch, name, gdpo_reward_keys=["a"])

    assert estimate([1, 10, 0], [3, 0, 2]) == pytest.approx(estimate([1, 0], [3, 2]))


def test_gdpo_normalises_each_reward_before_it_adds_them():
    parts = {"reward/a": torch.tensor([100.0, 0, 0, 0]), "reward/b": torch.tensor([0.0, 1, 0, 0])}
    batch = scored([0] * 4).with_samples(**parts)
    summed = torch.tensor([1.5, -0.5, -0.5, -0.5]) + 2 * torch.tensor([-0.5, 1.5, -0.5, -0.5])
    found = advantages(batch, "gdpo", gdpo_reward_keys=["a", "b"], gdpo_reward_weights=[1, 2])
    assert found == pytest.approx((summed / summed.std()).tolist(), abs=1e-5)
    with pytest.raises(RunError, match="has 'c', which the reward function did not always return"):
        advantages(batch, "gdpo", gdpo_reward_keys=["c"])


@pytest.mark.parametrize(
    ("method", "shares"), [("pow", [0, 0.2, 0.8]), ("max_min", [0.5, 0, 0.5]), ("max_random", [1 / 6, 1 / 6, 2 / 3])]
)
def test_policy_filtration_draws_by_score(method, shares):
    drawn = resampled(scored([0, 1, 2] * 1000), PfPpoConfig(reweight_method=method), (0,))
    assert (drawn.scores.long().bincount() / 3000).tolist() == pytest.approx(shares, abs=0.03)


RATIOS = [1.0, 3.0, 0.5, 0.8, 1.0]  # trainer over engine, for responses of 2 and 3 tokens


def correction(**settings):
    batch = scored([1, 0], [2, 3], rollout_log_probs=[-2.0] * 5)
    return corrected(batch, torch.tensor(RATIOS).log() - 2, CorrectionConfig(**settings))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"rollout_is": "token"}, [1, 2, 0.5, 0.8, 1]),
        ({"rollout_is": "token", "rollout_is_threshold": "0.6_2"}, [1, 0, 0, 0.8, 1]),
        ({"rollout_is": "token", "rollout_is_batch_normalize": True}, [w / 1.06 for w in (1, 2, 0.5, 0.8, 1)]),
        ({"rollout_is": "sequence"}, [2, 2, 0.4, 0.4, 0.4]),
        ({"rollout_is": "sequence", "rollout_is_batch_normalize": True}, [w / 1.2 for w in (2, 2, 0.4, 0.4, 0.4)]),
        ({"rollout_is": "geometric"}, [3**0.5] * 2 + [0.4 ** (1 / 3)] * 3),
    ],
)
def test_importance_weights(settings, weights):
    batch, metrics = correction(**settings)
    assert batch.tokens["rollout_weights"].tolist() == pytest.approx(weights, abs=1e-6)
    assert batch.mask.all()
    assert metrics["rollout_corr/rollout_is_max"] == pytest.approx(max(weights))


@pytest.mark.parametrize(
    ("kinds", "limits", "kept"),
    [
        ("token_k1", "0.3_1.5", [1, 1, 0, 1, 1]),
        ("token", "0.3_1.5", [1, 0, 1, 1, 1]),
        ("token_k1", "2.5", [1, 0, 1, 1, 1]),
        ("seq_sum_k1", "2.7", [0, 0, 1, 1, 1]),
        ("geometric", "1.5", [0, 0, 1, 1, 1]),
        ("token_k2", math.log(1.9) ** 2 / 2, [1, 0, 0, 1, 1]),
        ("seq_mean_k3", "0.4", [0, 0, 1, 1, 1]),
        ("token_k1,seq_max_k2", "0.1_1.5,0.5", [0, 0, 0, 1, 1]),
    ],
)
def test_rejection(kinds, limits, kept):
    batch, metrics = correction(rollout_rs=kinds, rollout_rs_threshold=limits)
    assert batch.mask.tolist() == list(map(bool, kept))
    assert metrics["rollout_corr/rollout_rs_masked_fraction"] == pytest.approx(1 - sum(kept) / 5)


def test_a_rejected_token_loses_no_reward_and_a_vetoed_response_stays_in_the_baseline():
    last_token_gone, _ = correction(rollout_rs="token_k1", rollout_rs_threshold="2.5")
    assert last_token_gone.rewards.tolist() == [1, 0, 0, 0, 0]
    vetoed, _ = correction(rollout_token_veto_threshold=0.6)
    assert advantages(vetoed, "grpo", norm_adv_by_std_in_grpo=False) == [0.5, 0.5, 0, 0, 0]
