"""Against what verl 0.9.1 computes on one small batch. VERL_REFERENCE names the folder with `expected-values.json`."""

import json
import os
from pathlib import Path

import pytest
import torch

from support.batches import actor_config, assert_equal, whole
from verl_like.algorithms.advantages import token_rewards, with_advantages
from verl_like.algorithms.kl import kl_estimate
from verl_like.algorithms.losses import actor_loss, critic_loss
from verl_like.algorithms.policy_losses import selected_tokens
from verl_like.batch import Batch
from verl_like.config.algorithm import AlgorithmConfig
from verl_like.config.load import load_part

if not os.environ.get("VERL_REFERENCE"):
    pytest.skip("VERL_REFERENCE is not set", allow_module_level=True)
EXPECTED = json.loads(Path(os.environ["VERL_REFERENCE"], "expected-values.json").read_text())
INPUTS = EXPECTED["inputs"]


def flat(rows):
    return torch.tensor([value for row in rows for value in row])


@pytest.fixture
def batch():
    found = Batch.from_lists([[1], [2]], INPUTS["group"], [[5] * len(row) for row in INPUTS["mask"]])
    names = ("old_log_probs", "ref_log_probs", "values", "returns", "advantages")
    found = found.with_tokens(mask=flat(INPUTS["mask"]).bool(), **{name: flat(INPUTS[name]) for name in names})
    found = found.with_samples(scores=torch.tensor(INPUTS["score"]), greedy_scores=torch.tensor(INPUTS["greedy_score"]))
    return found.with_tokens(rewards=token_rewards(found))


@pytest.mark.parametrize("case", EXPECTED["advantages"])
def test_advantages(batch, case):
    settings = {"adv_estimator": case.split(",")[0], "norm_adv_by_std_in_grpo": "false" not in case}
    found = with_advantages(batch, AlgorithmConfig(gamma=0.9, lam=0.8, **settings))
    assert_equal(found.advantages, flat(EXPECTED["advantages"][case]))
    if case == "gae":
        assert_equal(found.returns, flat(EXPECTED["gae_returns"]))


@pytest.mark.parametrize("case", EXPECTED["policy_loss"])
def test_policy_losses(batch, case):
    name, mode = case.split(", ")
    config = actor_config(
        policy_loss={"loss_mode": name}, loss_agg_mode=mode, clip_ratio_high=0.28, loss_scale_factor=5
    )
    log_probs = flat(INPUTS["log_probs"]).requires_grad_()
    if name == "kl_cov":
        batch = batch.with_tokens(selected=selected_tokens(log_probs.detach(), batch.tokens, config, torch.Generator()))
    loss, _ = actor_loss({"log_probs": log_probs}, whole(batch, config).tokens, config)
    loss.backward()
    assert loss.item() == pytest.approx(EXPECTED["policy_loss"][case]["loss"], abs=1e-5)
    assert_equal(log_probs.grad, flat(EXPECTED["policy_loss"][case]["grad"]))


def test_the_value_loss(batch):
    config, values = load_part({}).critic, flat(INPUTS["new_values"]).requires_grad_()
    loss, _ = critic_loss({"values": values}, whole(batch, config).tokens, config)
    loss.backward()
    assert loss.item() == pytest.approx(EXPECTED["value_loss"]["loss"], abs=1e-5)
    assert_equal(values.grad, flat(EXPECTED["value_loss"]["grad"]))


@pytest.mark.parametrize("kind", EXPECTED["kl"])
def test_kl(batch, kind):
    assert_equal(
        kl_estimate(flat(INPUTS["log_probs"]), batch.ref_log_probs, kind) * batch.mask, flat(EXPECTED["kl"][kind])
    )
