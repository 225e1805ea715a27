"""Distillation's formulas and the head's readout against plain loops, without ranks."""

from types import SimpleNamespace

import pytest
import torch

from support.batches import FULL_LOSS, assert_equal, random_batch, whole
from support.distillation import plain_token_loss
from verl_like.algorithms.distillation import student_loss
from verl_like.algorithms.losses import actor_loss
from verl_like.config.distillation import DistillationLossConfig
from verl_like.models.heads import LanguageHead, LogitRule
from verl_like.models.teacher_kl import OutputLayer, Run, TeacherKl

VOCABULARY = 50
ROWS = 23


def columns():
    tokens = dict(whole(random_batch()).tokens.items())
    size = len(tokens["mask"])
    tokens["teacher_log_probs"] = -5.6 + torch.randn(size)
    tokens["rollout_weights"] = torch.rand(size)
    log_probs = (-5.6 + 0.8 * torch.randn(size)).requires_grad_()
    return {"log_probs": log_probs, "entropy": torch.rand(size)}, tokens


@pytest.mark.parametrize("policy_gradient", [False, True])
@pytest.mark.parametrize("mode", ["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"])
def test_each_estimator_equals_a_plain_loop_off_the_old_policy(mode, policy_gradient):
    config = DistillationLossConfig(
        loss_mode=mode,
        use_task_rewards=False,
        use_policy_gradient=policy_gradient,
        distillation_loss_coef=0.3,
        loss_max_clamp=1.5,
        clip_ratio=0.1,
        clip_ratio_high=0.4,
    )
    outputs, tokens = columns()
    log_probs = outputs["log_probs"]
    expected = 0
    clipped = 0
    unclamped = []
    for place in tokens["mask"].nonzero()[:, 0]:
        value, _ = plain_token_loss(log_probs, tokens["teacher_log_probs"], place, config)
        unclamped.append(value.item())
        value = value.clamp(-1.5, 1.5)
        if policy_gradient:
            advantage = -value.item()
            ratio = (log_probs[place] - tokens["old_log_probs"][place]).exp()
            value = max(-advantage * ratio, -advantage * ratio.clamp(0.9, 1.4))
            clipped += bool(value > -advantage * ratio)
            if advantage < 0:
                value = value.clamp(max=-3 * advantage)
            value = value * tokens["rollout_weights"][place]
        expected = expected + value / tokens["mask"].sum()

    loss, metrics = student_loss(outputs, tokens, FULL_LOSS, config)
    assert_equal(loss, expected)
    assert_equal(torch.autograd.grad(loss, log_probs), torch.autograd.grad(expected, log_probs))
    assert metrics["distillation/loss_min"].item() == pytest.approx(min(unclamped), abs=1e-6)
    assert metrics["distillation/loss_max"].item() == pytest.approx(max(unclamped))
    assert max(unclamped) > 1.5
    if policy_gradient:
        assert metrics["distillation/pg_clipfrac"].item() == pytest.approx(clipped / len(unclamped))
        assert clipped


def test_with_task_rewards_the_loss_is_the_usual_one_plus_a_multiple():
    outputs, tokens = columns()
    alone, _ = student_loss(outputs, tokens, FULL_LOSS, DistillationLossConfig(use_task_rewards=False))
    both, metrics = student_loss(outputs, tokens, FULL_LOSS, DistillationLossConfig(distillation_loss_coef=0.3))
    usual, usual_metrics = actor_loss(outputs, tokens, FULL_LOSS)
    assert_equal(both, usual + 0.3 * alone)
    assert_equal(metrics["distillation/loss"], alone)
    assert_equal({name: metrics[name] for name in usual_metrics}, usual_metrics)


@pytest.mark.parametrize(("chunk_rows", "keep_logits"), [(1, False), (12, True), (None, False)])
@pytest.mark.parametrize(
    "settings",
    [
        {"loss_mode": "forward_kl"},
        {"loss_mode": "reverse_kl"},
        {"loss_mode": "forward_kl_topk", "topk": 3},
        {"loss_mode": "forward_kl_topk", "topk": 20, "log_prob_min_clamp": -4.0},
    ],
    ids=str,
)
def test_the_head_gives_the_plain_kl_and_its_gradient_in_chunks_of_any_size(settings, chunk_rows, keep_logits):
    torch.manual_seed(0)
    config = DistillationLossConfig(**settings)
    rule = LogitRule(VOCABULARY, softcap=4.0)
    layer = torch.nn.Linear(16, 64)
    hidden = torch.randn(ROWS, 16).requires_grad_()
    labels = torch.randint(VOCABULARY, (ROWS,))
    states = torch.randn(ROWS, 24)
    wide = OutputLayer(torch.randn(130, 24) / 3, None, LogitRule(VOCABULARY, scale=0.5))
    narrow = OutputLayer(torch.randn(VOCABULARY, 8), torch.randn(VOCABULARY), LogitRule(VOCABULARY))
    runs = [Run(0, 7, wide), Run(7, 8, narrow), Run(8, 15, wide), Run(15, ROWS, narrow)]
    upstream = torch.randn(2, ROWS)

    students = (torch.tanh(layer(hidden)[:, :VOCABULARY] / 4) * 4 / 0.7).log_softmax(1)
    values = []
    reports = []
    for row in range(ROWS):
        if row == 7 or row >= 15:
            logits = narrow.weight @ states[row, :8] + narrow.bias
        else:
            logits = 0.5 * wide.weight[:VOCABULARY] @ states[row]
        value, report = plain_token_loss(students[row], logits.log_softmax(0), labels[row], config)
        values.append(value)
        reports.append(report)
    expected = torch.stack(values) @ upstream[0] + students[range(ROWS), labels] @ upstream[1]

    head = LanguageHead(rule, 0.7, keep_logits, chunk_rows)
    outputs = head(
        SimpleNamespace(get_output_embeddings=lambda: layer), hidden, labels, TeacherKl(states, runs, config)
    )
    found = outputs["teacher_kl"] @ upstream[0] + outputs["log_probs"] @ upstream[1]
    assert_equal(outputs["teacher_kl"], torch.stack(values))
    for name in reports[0]:
        assert_equal(outputs[name], torch.tensor([report[name] for report in reports]))
    leaves = (hidden, layer.weight, layer.bias)
    assert_equal(torch.autograd.grad(found, leaves), torch.autograd.grad(expected, leaves))


def test_the_top_k_of_more_than_the_vocabulary_is_the_whole_forward_kl():
    torch.manual_seed(0)
    rule = LogitRule(VOCABULARY)
    runs = [Run(0, ROWS, OutputLayer(torch.randn(64, 8), None, rule))]
    states = torch.randn(ROWS, 8)
    raw = torch.randn(ROWS, 64)
    top_k, exact = (
        TeacherKl(states, runs, DistillationLossConfig(loss_mode=mode, topk=1000))(raw, slice(0, ROWS), rule, 1.0)
        for mode in ("forward_kl_topk", "forward_kl")
    )
    assert_equal(top_k[:, 0], exact[:, 0])
    assert_equal(top_k[:, 1:], torch.ones(ROWS, 3))
