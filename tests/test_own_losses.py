"""A user's loss gets every column of the batch."""

import pytest
import torch

from support.batches import actor_config, assert_equal, random_batch, whole
from support.models import VOCABULARY, tiny
from support.runs import column, toy_settings, train
from support.workers import start_actor
from verl_like.algorithms.losses import for_actor_loss
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.planning.plan import Limits

# It is NaN on a filler, whose scores are 0, and on tokens that the engine did not sample.
WEIGHTED = """
def loss(log_probs, tokens, config):
    weight = tokens["features"].sum(-1) * tokens["rollout_log_probs"].exp() / tokens["scores"]
    return -weight * log_probs, {"weight": weight}
"""
REPORTING = """
def loss(log_probs, tokens, config):
    names = ["values", "returns", "rewards", "rollout_log_probs", "scores", "reward/seven"]
    return -tokens["advantages"] * log_probs, {f"seen/{name}": tokens[name] for name in names}
"""


def own_loss(folder, text):
    (folder / "loss.py").write_text(text)
    return f"{folder / 'loss.py'}:loss"


def test_token_and_sample_columns_reach_the_loss_beside_fillers(pool, tmp_path):
    config = actor_config(policy_loss={"loss_mode": own_loss(tmp_path, WEIGHTED)})
    batch = random_batch(prompt_lengths=[4], n=3)  # two ranks run three responses, so one runs a filler
    assert not batch.mask.all()
    engine = torch.where(batch.mask, -torch.rand(batch.num_tokens), torch.nan)
    features = torch.rand(batch.num_tokens, 2)
    batch = batch.with_tokens(rollout_log_probs=engine, features=features)
    batch = batch.with_samples(scores=torch.tensor([1.0, 2.0, 4.0]))

    model = plain_model(tiny())
    log_probs = plain_outputs(model, batch, VOCABULARY)["log_probs"]
    weights = (features.sum(-1) * engine.exp() / batch.spread(batch.scores))[batch.mask]
    (-weights * log_probs[batch.mask]).mean().backward()

    actor = start_actor(pool(2), tiny(), config, training=Limits(4096, 1))
    output = actor.backward(for_actor_loss(whole(batch, config), config))
    assert output.sums["weight"] == pytest.approx(float(weights.mean()), rel=1e-5)
    assert_equal(actor.gradients()[0], {name: parameter.grad for name, parameter in model.named_parameters()})


def test_the_columns_of_a_ppo_step_reach_the_loss(pool, tmp_path):
    changes = {
        "algorithm.adv_estimator": "gae",
        "critic.model.path": str(tiny()),
        "A.actor.policy_loss.loss_mode": own_loss(tmp_path, REPORTING),
        "A.rollout.calculate_log_probs": True,
        "trainer.total_training_steps": 1,
    }
    steps = train(pool(1), toy_settings(tmp_path, changes, "def compute_score(): return {'score': 2, 'seven': 7}"))
    assert column(steps, "actor/seen/scores") == pytest.approx([2])
    assert column(steps, "actor/seen/reward/seven") == pytest.approx([7])
    assert column(steps, "actor/seen/values") == pytest.approx(column(steps, "critic/values/mean"), abs=1e-3)
    assert column(steps, "actor/seen/returns") == pytest.approx(column(steps, "critic/returns/mean"), abs=1e-3)
    assert steps[1]["actor/seen/rollout_log_probs"] < 0 < steps[1]["actor/seen/rewards"]


def test_a_built_in_loss_is_sent_only_what_it_reads():
    batch = random_batch()
    batch = batch.with_tokens(values=torch.zeros(batch.num_tokens)).with_samples(scores=torch.zeros(len(batch)))
    sent = for_actor_loss(whole(batch), actor_config())
    assert "advantages" in sent
    assert "values" not in sent
    assert "scores" not in sent
