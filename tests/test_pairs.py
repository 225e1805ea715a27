"""Features together, against the plain reference.

CI runs everything at once with each engine, which covers every pair; the slow cases have each pair by itself.
Step 2 is checked against stock transformers on the weights that step 1 exported.
"""

import itertools

import peft
import pytest
import torch
from safetensors.torch import load_file

from support.batches import assert_equal
from support.features import REWARD, settings_for
from support.runs import column, toy_settings, train
from verl_like.algorithms.losses import actor_loss
from verl_like.config import load_config
from verl_like.data.tokenizer import Tokenizer
from verl_like.models.plain import image_arguments, plain_model, plain_outputs
from verl_like.trainer.updates import Updates

FEATURES = ("lora", "vision", "multi-turn", "ulysses", "tensor parallelism", "critic", "native", "vllm", "resume")
EVERYTHING = ("lora", "vision", "multi-turn", "ulysses", "critic", "resume")
CASES = [
    (*EVERYTHING, "native"),
    (*EVERYTHING, "vllm", "tensor parallelism"),
    *(
        pytest.param(pair, marks=pytest.mark.slow)
        for pair in itertools.combinations(FEATURES, 2)
        if pair != ("native", "vllm")
    ),
]


def plain_values(folder, start, batch):
    model, stored = plain_model(start), load_file(folder / "model.safetensors")
    backbone, values = type(model).from_pretrained(folder, attn_implementation="eager").base_model, []
    for group, response in zip(batch.groups, batch.split(batch.response_ids), strict=True):
        ids = torch.cat([batch.prompts()[group], response]).long()
        backbone.rope_deltas = None
        images = image_arguments(model, ids, batch.pictures[group] if batch.pictures else ())
        hidden = backbone(ids[None], use_cache=False, **images).last_hidden_state[0, -len(response) - 1 : -1]
        values.append(hidden @ stored["score.weight"][0] + stored["score.bias"])
    return torch.cat(values) * batch.mask


@pytest.mark.parametrize("features", CASES, ids=" + ".join)
def test_features_together_give_the_plain_update(pool, tmp_path, monkeypatch, features):
    changes = settings_for(features, tmp_path)
    settings = toy_settings(tmp_path, changes, REWARD)
    ranks = pool(2, vllm=(changes["A.rollout.name"] == "vllm") * (1 + ("tensor parallelism" in features)))
    if "resume" in features:
        first = {"trainer.total_training_steps": 1, "A.rollout.name": "native"}
        train(pool(1), toy_settings(tmp_path, changes | first, REWARD))
        (tmp_path / "calls").unlink(missing_ok=True)
    seen, run = {}, Updates.run

    def recording(self, role, group, mini_batches):
        (seen[role],) = mini_batches
        return run(self, role, group, [seen[role]])

    monkeypatch.setattr(Updates, "run", recording)
    steps = train(ranks, settings)
    assert list(steps) == [1, 2]["resume" in features :]

    start, saved, batch = changes["A.model.path"], tmp_path / "run/global_step_1", seen["actor"].joined()
    model, vocabulary = plain_model(saved / "actor/huggingface"), Tokenizer(saved / "actor/huggingface").vocabulary
    if "lora" in features:
        model = peft.PeftModel.from_pretrained(
            plain_model(start), saved / "actor/lora_adapter", is_trainable=True
        ).base_model.model
    outputs = plain_outputs(model, batch, vocabulary)
    actor_loss(outputs, batch.tokens, load_config(settings).actor)[0].backward()
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).double().norm()
    assert steps[2]["actor/grad_norm"] == pytest.approx(float(norm), rel=1e-3)
    assert_equal(batch.rollout_log_probs.nan_to_num(), outputs["log_probs"].detach(), 2e-4)
    assert_equal(batch.ref_log_probs, plain_outputs(plain_model(start), batch, vocabulary)["log_probs"].detach(), 1e-4)
    assert (batch.ref_log_probs - outputs["log_probs"]).abs().max() > 0.01
    if "critic" in features:
        assert_equal(batch.values, plain_values(saved / "critic/huggingface", start, batch).detach(), 1e-4)
    if "multi-turn" in features:
        callers = (tmp_path / "calls").read_text().split()
        assert len(callers) == sum(column(steps, "tools/calc_gsm8k_reward/calls")) > 0
        assert not batch.mask.all()
        assert set(callers) == (
            {"0"} if "tensor parallelism" in features and changes["A.rollout.name"] == "vllm" else {"0", "1"}
        )
