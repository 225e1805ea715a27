"""Importance weights within the loss, against those that the driver computes from a forward pass of its own."""

from dataclasses import replace
from functools import partial

import pytest

from support.runs import toy_settings, train
from verl_like.trainer import experience, old_policy
from verl_like.trainer.ppo import PpoTrainer
from verl_like.trainer.ppo_job import PpoJob

COMPARED = ("actor/grad_norm", "actor/pg_loss", "rollout_corr/rollout_is_mean", "rollout_corr/rollout_is_max")


def stale(completion):
    shifts = (completion.token_ids % 5 / 2 - 1).astype("float32")
    return replace(completion, log_probs=completion.log_probs + shifts)


class WithStaleTokens(PpoTrainer):
    def sample(self, progress, timed):
        samples, progress, metrics = super().sample(progress, timed)
        return [replace(sample, completion=stale(sample.completion)) for sample in samples], progress, metrics


@pytest.mark.parametrize("mini_batch", [4, 2])
def test_late_weights_give_the_same_update_with_one_pass_fewer(pool, tmp_path, monkeypatch, mini_batch):
    changes = {
        "trainer.v1.trainer_mode": "colocate_async",
        "trainer.total_training_steps": 1,
        "data.train_batch_size": 4,
        "A.actor.ppo_mini_batch_size": mini_batch,
    }
    parts_for_calls = old_policy.parts_for_calls
    passed = []

    def counting(batch, config):
        passed[-1] += len(batch)
        return parts_for_calls(batch, config)

    def first_step(name):
        passed.append(0)
        job = partial(PpoJob, trainer_class=WithStaleTokens)
        return train(pool(2), toy_settings(tmp_path / name, changes), job=job)[1]

    monkeypatch.setattr(old_policy, "parts_for_calls", counting)
    late = first_step("late")
    monkeypatch.setattr(experience, "weighs_late", lambda config: False)
    early = first_step("early")

    assert passed[0] < passed[1]
    assert late["rollout_corr/rollout_is_max"] == 2
    assert [late[name] for name in COMPARED] == pytest.approx([early[name] for name in COMPARED], rel=1e-4, abs=1e-6)
