"""Every estimator, policy loss, KL estimator and aggregation against its plain loop in support/formulas.py.

The cases come from the package's own lists, so a new entry fails here until it has a loop.
"""

import math
from collections import defaultdict
from statistics import fmean
from typing import get_args

import pytest
import torch

from support import formulas
from support.batches import actor_config, whole
from verl_like.algorithms.advantages import ESTIMATORS, with_advantages
from verl_like.algorithms.losses import actor_loss
from verl_like.algorithms.policy_losses import POLICY_LOSSES, selected_tokens
from verl_like.batch import Batch
from verl_like.config.algorithm import AlgorithmConfig, Estimator
from verl_like.config.roles import Aggregation, KlType, LossMode

GROUPS = [0, 0, 0, 0, 1, 2, 2, 3, 3, 3, 4, 4, 4]
UNTRAINED = 2  # a response without a score
UNREWARDED = 8
# No two are equal, so a loss that reads the wrong one differs.
SETTINGS = {
    "clip_ratio_low": 0.15,
    "clip_ratio_high": 0.3,
    "clip_ratio_c": 2.0,
    "tau_pos": 0.8,
    "tau_neg": 1.4,
    "loss_scale_factor": 7,
    "entropy_coeff": 0.03,
}
POLICY_SETTINGS = {"dro_beta": 0.6, "ppo_kl_coef": 0.4, "kl_cov_ratio": 0.2, "clip_cov_lb": 0.1, "clip_cov_ub": 1.0}


def wide_batch(seed):
    """Groups of 1 to 4, with observations, and with ratios far to both sides of every clip."""
    torch.manual_seed(seed)
    lengths = torch.randint(1, 12, (len(GROUPS),)).tolist()
    batch = Batch.from_lists([[1]] * 5, GROUPS, [[2] * length for length in lengths])

    def uniform(low, high, size=batch.num_tokens):
        return torch.empty(size, dtype=torch.float64).uniform_(low, high)

    mask = uniform(0, 1) > 0.2
    mask[batch.offsets[:-1]] = True
    mask[batch.sample_of_token == UNTRAINED] = False
    batch = batch.with_tokens(
        mask=mask,
        rewards=uniform(-1, 1) * mask * (batch.sample_of_token != UNREWARDED),
        values=uniform(-1, 1),
        advantages=uniform(-2, 2) * mask * (uniform(0, 1) > 0.1),
        log_probs=uniform(0.02, 0.98).log(),
        old_log_probs=uniform(0.02, 0.98).log(),
        ref_log_probs=uniform(0.02, 0.98).log(),
        entropy=uniform(0, 3),
        sum_pi_squared=uniform(0.96, 1),
        rollout_weights=uniform(0.5, 2),
        selected=uniform(0, 1) > 0.7,
    )
    names = ("greedy_scores", "reward/a", "reward/b")
    return batch.with_samples(**{name: uniform(0, 1, len(batch)) for name in names})


def responses_of(batch):
    """Those with a trained token."""
    responses = []
    groups = defaultdict(list)
    for index in range(len(batch)):
        one = batch.select([index])
        tokens = [token_of(one, position) for position in range(one.num_tokens) if one.mask[position]]
        if tokens:
            group = groups[int(batch.groups[index])]
            extras = {key: float(one.samples[f"reward/{key}"]) for key in "ab"}
            response = formulas.Response(tokens, float(one.samples["greedy_scores"]), extras, group)
            group.append(response)
            responses.append(response)
    return responses


def token_of(response, position):
    row = {name: column[position].item() for name, column in response.tokens.items()}
    return formulas.Token(
        position=position,
        reward=row["rewards"],
        value=row["values"],
        advantage=row["advantages"],
        log_prob=row["log_probs"],
        held=row["log_probs"],
        old=row["old_log_probs"],
        ref=row["ref_log_probs"],
        entropy=row["entropy"],
        sum_pi_squared=row["sum_pi_squared"],
        rollout_weight=row["rollout_weights"],
        selected=row["selected"],
    )


def assert_column(batch, column, expected):
    assert column[batch.mask].tolist() == pytest.approx(expected, rel=1e-5, abs=1e-6)
    assert not column[~batch.mask].any()


def assert_actor_loss(seed, mode, **settings):
    config = actor_config(**SETTINGS, **settings, policy_loss=POLICY_SETTINGS | {"loss_mode": mode})
    batch = whole(wide_batch(seed), config)
    log_probs = batch.tokens["log_probs"].clone().requires_grad_()
    loss, _ = actor_loss({"log_probs": log_probs, "entropy": batch.tokens["entropy"]}, batch.tokens, config)
    loss.backward()
    responses = responses_of(batch)
    assert loss.item() == pytest.approx(formulas.actor_loss(responses, config), rel=1e-5, abs=1e-6)
    assert_column(batch, log_probs.grad, formulas.actor_gradient(responses, config))


def test_the_settings_the_registries_and_the_loops_have_the_same_names():
    assert set(get_args(Estimator)) == set(ESTIMATORS) == set(formulas.ESTIMATORS)
    assert set(get_args(LossMode)) == set(POLICY_LOSSES) == set(formulas.POLICY_LOSSES)
    assert {kind.removesuffix("+") for kind in get_args(KlType)} == set(formulas.KL_ESTIMATORS)
    assert set(get_args(Aggregation)) == set(formulas.AGGREGATIONS)


@pytest.mark.parametrize(("seed", "divides_by_std"), [(0, True), (1, True), (2, False)])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator(name, seed, divides_by_std):
    config = AlgorithmConfig(
        adv_estimator=name,
        gamma=0.9,
        lam=0.7,
        norm_adv_by_std_in_grpo=divides_by_std,
        gdpo_reward_keys=("a", "b"),
        gdpo_reward_weights=(1.0, 0.3),
    )
    batch = wide_batch(seed)
    expected = [advantage for row in formulas.ESTIMATORS[name](responses_of(batch), config) for advantage in row]
    assert_column(batch, with_advantages(batch, config).advantages, expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mode", POLICY_LOSSES)
def test_policy_loss_and_its_gradient(mode, seed):
    assert_actor_loss(seed, mode)


@pytest.mark.parametrize("kind", get_args(KlType))
def test_kl_estimator_and_its_gradient(kind):
    assert_actor_loss(0, "gpg", use_kl_loss=True, kl_loss_coef=0.7, kl_loss_type=kind)


@pytest.mark.parametrize("mode", ["vanilla", "sapo"])
@pytest.mark.parametrize("aggregation", get_args(Aggregation))
def test_aggregation_and_its_gradient(aggregation, mode):
    assert_actor_loss(0, mode, use_kl_loss=True, kl_loss_coef=0.7, loss_agg_mode=aggregation)


@pytest.mark.parametrize("seed", range(3))
def test_the_tokens_that_covariance_selects(seed):
    batch = wide_batch(seed)
    tokens = [token for response in responses_of(batch) for token in response.tokens]
    mean_advantage = fmean(token.advantage for token in tokens)
    mean_log_prob = fmean(token.log_prob for token in tokens)
    covariances = [(token.advantage - mean_advantage) * (token.log_prob - mean_log_prob) for token in tokens]

    def selected(**settings):
        config = actor_config(**SETTINGS, policy_loss=POLICY_SETTINGS | settings)
        column = selected_tokens(batch.tokens["log_probs"], batch.tokens, config, torch.Generator())
        assert not column[~batch.mask].any()
        return set(column[batch.mask].nonzero()[:, 0].tolist())

    highest = sorted(range(len(tokens)), key=lambda index: -covariances[index])
    assert selected(loss_mode="kl_cov") == set(highest[: int(0.2 * len(tokens))])

    candidates = set()
    for index, token in enumerate(tokens):
        ratio = math.exp(token.log_prob - token.old)
        is_clipped = formulas.ppo_objective(ratio, token.advantage, actor_config(**SETTINGS)) != ratio * token.advantage
        if 0.1 < covariances[index] < 1.0 and not is_clipped:
            candidates.add(index)
    assert selected(loss_mode="clip_cov", clip_cov_ratio=1.0) == candidates
    (drawn,) = selected(loss_mode="clip_cov", clip_cov_ratio=0.001)
    assert drawn in candidates
