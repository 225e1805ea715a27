"""Several ranks over NCCL against one rank. With fewer than four GPUs, the ranks share them: see conftest.py."""

from dataclasses import replace

import pytest

from support.batches import plain_update, random_batch, relative_error, whole
from support.features import REWARD, settings_for
from support.models import tiny
from support.runs import column, toy_settings, train
from support.workers import start_actor
from verl_like.commands import self_check
from verl_like.config.load import load_part
from verl_like.controller import ResourcePool
from verl_like.planning.plan import Limits
from verl_like.sampling.sync_batches import SyncBatches

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
COMMON = {
    "A.actor.optim.lr": 1e-3,
    "A.actor.ppo_mini_batch_size": 2,
    "A.actor.use_torch_compile": False,
    "A.actor.ppo_max_token_len_per_gpu": 64,  # several micro-batches, and fillers
    "A.rollout.enforce_eager": True,
    "A.rollout.max_num_seqs": 16,
    "data.max_response_length": 24,
    "trainer.device": DEVICE,
    "trainer.device_memory_gb": 8,
    "trainer.total_training_steps": 3,
}
OFFLOAD = {"A.actor.fsdp_config": {"param_offload": True, "optimizer_offload": True}}
VLLM = {"A.rollout": {"dtype": "bfloat16", "enforce_eager": False}}
AS_BY_DEFAULT = {"A.actor.fsdp_config.dtype": "bfloat16", "A.actor.use_torch_compile": True}
# Ranks, features, and further settings.
LAYOUTS = {
    "ulysses_and_offload": (2, ["ulysses"], OFFLOAD | {"A.rollout.free_cache_engine": True}),
    "ulysses_compiled_in_bfloat16": (2, ["ulysses"], AS_BY_DEFAULT),
    "state_on_the_host": (2, [], {"A.actor.fsdp_config.offload_policy": True}),
    "hybrid_shards": (4, [], {"A.actor.fsdp_config.fsdp_size": 2}),
    "vision_with_lora": (2, ["vision", "lora"], {"A.actor.fsdp_config.reshard_after_forward": True}),
    "a_critic": (2, ["critic"], {}),
    "vllm_replicas": (2, ["vllm"], VLLM),
    "vllm_tensor_parallel_with_sleep": (2, ["tensor parallelism"], VLLM | {"A.rollout.free_cache_engine": True}),
}
ON_ONE_RANK = {"A.rollout.name": "native", "A.actor.use_torch_compile": False}


def run_on(ranks, folder, changes):
    with ResourcePool(DEVICE, 1, ranks) as pool:
        return train(pool, toy_settings(folder, changes, REWARD))


def assert_same_norms(found, expected, tolerance):
    for name in ("actor/grad_norm", "critic/grad_norm"):
        print(name, column(found, name), column(expected, name))
        assert column(found, name) == pytest.approx(column(expected, name), rel=tolerance)
    assert min(column(found, "actor/grad_norm")) > 0


@pytest.fixture
def same_samples(monkeypatch):
    """A step that an earlier run of the test has sampled gets those samples again."""
    take = SyncBatches.take
    by_step = {}

    def take_once(batches, progress, timed):
        if progress.step not in by_step:
            by_step[progress.step] = take(batches, progress, timed)
        taken = by_step[progress.step]
        return replace(taken, metrics=dict(taken.metrics))

    monkeypatch.setattr(SyncBatches, "take", take_once)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradient_norms_equal_those_of_one_rank(cluster, same_samples, collectives, tmp_path, layout):
    ranks, features, further = LAYOUTS[layout]
    changes = settings_for(features, tmp_path) | COMMON | further
    before = collectives.compared
    several = run_on(ranks, tmp_path / "several", changes)
    assert collectives.mismatches() == []
    assert collectives.compared > before + 50
    assert max(column(several, "training/rollout_log_probs_diff_mean")) < 0.03
    one = run_on(1, tmp_path / "one", changes | ON_ONE_RANK)
    assert_same_norms(several, one, 0.05 if "bfloat16" in layout else 2e-3)


def test_divided_experts_give_the_plain_gradient_and_load_on_another_layout(cluster, tmp_path):
    folder = tiny("qwen3_moe", num_experts=8)
    batch = whole(random_batch())
    _, _, gradients = plain_update(folder, batch)
    contents = ["model", "optimizer"]
    with ResourcePool(DEVICE, 1, 4) as pool:
        for size in (4, 2):
            with pool.borrowed():
                actor = start_actor(pool, folder, expert_parallel=size, recomputed_layers=1, training=Limits(24))
                actor.backward(batch)
                error = relative_error(actor.gradients()[0], gradients)
                print(f"expert parallelism {size}: gradient error {error:.2g}")
                assert error < 1e-4
                if size == 4:
                    actor.update(batch, 1e-3)
                    actor.start_saving(tmp_path, contents, False)
                    assert actor.finish_saving() == [None] * 4
                    saved = actor.weights()[0]
                else:
                    actor.load(tmp_path, contents)
                    assert relative_error(actor.weights()[3], saved) == 0


def test_expert_parallelism_gives_the_norms_of_one_rank_and_resumes_on_another_layout(cluster, same_samples, tmp_path):
    """One step each with 4 on four ranks, with 2 on the same four, and with 2 on two beside Ulysses."""
    changes = settings_for([], tmp_path) | COMMON | {"A.model.path": str(tiny("qwen3_moe", num_experts=8))}

    def until(step, size):
        layout = {"expert_parallel_size": size, "reshard_after_forward": True}
        further = {"A.actor.fsdp_config": layout, "A.ref.fsdp_config": layout, "trainer.total_training_steps": step}
        return changes | further

    steps = {}
    with ResourcePool(DEVICE, 1, 4) as pool:
        for step, size in ((1, 4), (2, 2)):
            with pool.borrowed():
                steps |= train(pool, toy_settings(tmp_path / "divided", until(step, size), REWARD))
    steps |= run_on(2, tmp_path / "divided", until(3, 2) | {"A.actor.ulysses_sequence_parallel_size": 2})
    assert list(steps) == [1, 2, 3]
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < 0.03
    assert_same_norms(steps, run_on(1, tmp_path / "whole", changes), 2e-3)


def test_a_run_resumes_on_another_number_of_ranks(cluster, same_samples, tmp_path):
    changes = settings_for([], tmp_path) | COMMON
    steps = run_on(2, tmp_path / "resumed", changes | {"trainer.total_training_steps": 1})
    steps |= run_on(3, tmp_path / "resumed", changes)
    assert list(steps) == [1, 2, 3]
    assert_same_norms(steps, run_on(1, tmp_path / "whole", changes), 2e-3)


@pytest.mark.parametrize("engine", ["native", "vllm"])
def test_separate_pools_get_the_trainers_weights(cluster, tmp_path, engine):
    """With a threshold of 1 every token is fresh, so each is compared with the trainer."""
    separate = {
        "trainer.v1": {"trainer_mode": "separate_async", "sampler.max_off_policy_threshold": 1},
        "A.rollout": {"name": engine, "nnodes": 1, "n_gpus_per_node": 2},
        "A.actor.optim.lr": 1e-2,
    }
    steps = run_on(2, tmp_path, settings_for([], tmp_path) | COMMON | separate)
    assert min(column(steps, "actor/grad_norm")) > 0
    assert max(column(steps, "training/rollout_log_probs_diff_mean")) < 0.03


def test_the_self_check_passes(cluster, capsys):
    config = load_part({"actor_rollout_ref.rollout.tensor_model_parallel_size": 2, "trainer.device_memory_gb": 8})
    with ResourcePool(DEVICE, 1, 2) as pool:
        self_check.check(pool, config)
    printed = capsys.readouterr().out
    print(printed)
    for part in ("compiled", "native engine", "save and resume: the", "vLLM, tensor parallelism 2", "passed"):
        assert part in printed
