"""Whole asynchronous runs on the toy task."""

import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from support.features import REWARD as LENGTH_REWARD
from support.features import settings_for
from support.marks import slow_except
from support.models import tiny_caller, tiny_judge
from support.runs import SEPARATE, column, resumed_from, toy_settings, train
from verl_like.models.plain import plain_model, plain_outputs
from verl_like.sampling.batches import batch_of
from verl_like.trainer.ppo import PpoTrainer
from verl_like.trainer.ppo_job import PpoJob

COLOCATED = {"trainer.v1.trainer_mode": "colocate_async"}
MODES = {"colocated": COLOCATED, "separate": SEPARATE}
OFF_POLICY = "training/off_policy"
# Long and uneven responses, so that pauses cut them.
UNEVEN = {
    "data.max_response_length": 150,
    "data.train_batch_size": 2,
    "A.rollout.n": 2,
    "trainer.total_training_steps": 4,
    "trainer.v1.colocate_async.num_warmup_batches": 2,
    "trainer.v1.separate_async.num_warmup_batches": 2,
}
KEEPING_MODELS = {"trainer.save_freq": 1, "A.actor.checkpoint.save_contents": ["model", "optimizer", "hf_model"]}


def train_and_keep_samples(ranks, settings):
    by_step = {}

    class Keeping(PpoTrainer):
        def sample(self, progress, timed):
            result = super().sample(progress, timed)
            by_step[progress.step + 1] = result[0]
            return result

    return train(ranks, settings, job=partial(PpoJob, trainer_class=Keeping)), by_step


def assert_log_probs_are_those_of_their_versions(settings, folder, samples):
    batch = batch_of(samples)
    versions = np.concatenate([np.repeat(*zip(*sample.versions, strict=True)) for sample in samples])
    drawn = batch.rollout_log_probs[batch.mask].numpy()
    assert len(versions) == len(drawn)
    start = settings["actor_rollout_ref.model.path"]
    vocabulary = len(AutoTokenizer.from_pretrained(start))
    for version in np.unique(versions):
        saved = folder / f"run/global_step_{version}/actor/huggingface"
        model = plain_model(saved if version else start)
        with torch.no_grad():
            expected = plain_outputs(model, batch, vocabulary, 1.0)["log_probs"][batch.mask].numpy()
        gaps = np.abs(drawn - expected)
        assert gaps[versions == version].max() < 2e-4
        assert gaps[versions != version].mean() > 2e-3


@pytest.mark.parametrize(
    ("mode", "engine", "features"),
    [
        ("colocated", "native", []),
        ("separate", "native", []),
        ("colocated", "native", ["multi-turn"]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("separate", "native", ["multi-turn"]),
                ("colocated", "vllm", []),
                ("separate", "vllm", []),
                ("separate", "vllm", ["multi-turn", "tensor parallelism"]),
            ]
        ),
    ],
)
def test_each_token_has_the_log_prob_of_its_own_version(pool, tmp_path, mode, engine, features):
    changes = settings_for(features, tmp_path) if features else {}
    changes |= MODES[mode] | UNEVEN | KEEPING_MODELS | {"A.rollout.name": engine}
    changes["data.max_response_length"] = 350  # so that even a late pause cuts some response
    if "tensor parallelism" in features:
        changes["A.rollout.n_gpus_per_node"] = 2
    settings = toy_settings(tmp_path, changes, LENGTH_REWARD)
    steps, by_step = train_and_keep_samples(pool(1, vllm=engine == "vllm" and mode == "colocated"), settings)

    samples = list(itertools.chain(*by_step.values()))
    assert_log_probs_are_those_of_their_versions(settings, tmp_path, samples)
    assert set(Counter(sample.group for sample in samples).values()) == {2}
    assert len({sample.group for sample in samples}) == 8
    assert max(column(steps, f"{OFF_POLICY}/carried_token_share")) > 0
    assert set(column(steps, "training/rollout_alarm")) == {0}
    sample_sizes = column(steps, "rollout_corr/rollout_is_eff_sample_size")
    assert 0 < min(sample_sizes) < 1
    assert max(sample_sizes) <= 1
    if mode == "colocated":
        assert max(len(sample.versions) for sample in samples) > 1


def test_without_learning_a_paused_and_moved_response_is_the_uninterrupted_one(pool, tmp_path):
    frozen = COLOCATED | UNEVEN | {"A.actor.optim.lr": 0.0, "A.actor.optim.weight_decay": 0.0}
    never_paused = frozen | {"trainer.v1.sampler.max_off_policy_threshold": 1}
    runs = [
        train_and_keep_samples(pool(ranks), toy_settings(tmp_path / str(ranks), changes))[1]
        for ranks, changes in [(2, frozen), (1, never_paused)]
    ]
    paused, whole = (sorted(itertools.chain(*run.values()), key=lambda sample: sample.group) for run in runs)
    assert max(len(sample.versions) for sample in paused) > 1
    assert max(len(sample.versions) for sample in whole) == 1
    for sample, expected in zip(paused, whole, strict=True):
        assert sample.completion.token_ids.tolist() == expected.completion.token_ids.tolist()
        np.testing.assert_allclose(sample.completion.log_probs, expected.completion.log_probs, atol=1e-4)


@pytest.mark.parametrize("features", slow_except([(), ("multi-turn",)], ("multi-turn",)))
def test_a_resumed_run_trains_what_the_checkpoint_holds(pool, tmp_path, features):
    changes = settings_for(features, tmp_path) | COLOCATED | UNEVEN | {"trainer.save_freq": 1}
    settings = toy_settings(tmp_path, changes, LENGTH_REWARD)
    _, first = train_and_keep_samples(pool(1), settings)
    resuming = resumed_from(tmp_path / "run/global_step_1")
    resuming["trainer.default_local_dir"] = str(tmp_path / "resumed")
    _, resumed = train_and_keep_samples(pool(1), settings | resuming)
    assert list(resumed) == [2, 3, 4]
    groups = Counter(sample.group for sample in itertools.chain(first[1], *resumed.values()))
    assert groups == dict.fromkeys(range(8), 2)


FEATURES = {
    "lora": ["lora"],
    "vision": ["vision"],
    "critic": ["critic"],
    "all": ["lora", "vision", "critic", "multi-turn"],
}
BATCH_REWARD = "def compute_score(solution_strs): return [len(text) / 100 for text in solution_strs]"


@pytest.mark.parametrize("name", slow_except(FEATURES, "all"))
@pytest.mark.parametrize("mode", slow_except(MODES, "colocated"))
def test_features_combine_with_validation_and_a_batch_reward(pool, tmp_path, mode, name):
    changes = settings_for(FEATURES[name], tmp_path) | MODES[mode]
    changes |= {"data.train_batch_size": 2, "trainer.total_training_steps": 3, "trainer.save_freq": -1}
    changes |= {"data.val_files": changes["data.train_files"], "data.val_max_samples": 2, "trainer.test_freq": 2}
    steps = train(pool(2), toy_settings(tmp_path, changes, BATCH_REWARD))
    assert len(column(steps, "actor/grad_norm")) == 3
    assert max(column(steps, "actor/grad_norm")) > 0
    assert any(metric.startswith("val-core/") for metric in steps[2])
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_reward_model_and_remax_work_in_each_mode(pool, tmp_path, mode):
    judged = {"reward.reward_model": {"enable": True, "model_path": str(tiny_judge())}}
    changes = MODES[mode] | UNEVEN | judged | {"algorithm.adv_estimator": "remax", "A.model.path": str(tiny_caller())}
    steps = train(pool(1), toy_settings(tmp_path, changes))
    assert len(set(column(steps, "critic/score/mean"))) == 4
    assert max(column(steps, "actor/grad_norm")) > 0
