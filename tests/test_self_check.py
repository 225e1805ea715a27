"""The self-check passes on a sound machine, and fails for each fault that it is meant to find."""

import pytest

from support.workers import inside
from verl_like.commands import self_check
from verl_like.commands.checking.steps import StepChecks
from verl_like.commands.checking.toy_model import toy_model
from verl_like.config.load import load_part
from verl_like.controller import ResourcePool
from verl_like.errors import RunError

NATIVE = {"actor_rollout_ref.rollout.name": "native", "actor_rollout_ref.actor.fsdp_config.dtype": "float32"}


def test_it_passes_on_two_ranks(pool, capsys):
    self_check.check(pool(2), load_part(NATIVE))
    printed = capsys.readouterr().out
    for part in ("all-to-all: correct", "Ulysses 2", "native engine: over 3 steps", "save and resume: the", "passed"):
        assert part in printed


@pytest.mark.slow
def test_it_covers_vllm_with_the_users_tensor_parallelism(pool, capsys):
    self_check.check(pool(2, vllm=2), load_part({"actor_rollout_ref.rollout.tensor_model_parallel_size": 2}))
    assert "vLLM, tensor parallelism 2: over 3 steps" in capsys.readouterr().out


def keep_the_first_weights(rank):
    from verl_like.rollout.native.model import CachedModel

    load, first = CachedModel.load, {}

    def load_the_first(model, weights):
        present = {name: tensor.clone() for name, tensor in weights}
        load(model, first.setdefault("weights", present).items())

    CachedModel.load = load_the_first


def forget_the_optimizer(rank):
    from verl_like.workers.learning import LearningWorker

    load = LearningWorker.load
    LearningWorker.load = lambda worker, folder, contents: load(worker, folder, ["model"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [(keep_the_first_weights, "log-probs differ from the trainer's"), (forget_the_optimizer, "after a resume")],
)
def test_it_finds_a_planted_fault(cluster, fault, message):
    config = load_part(NATIVE)
    with ResourcePool("cpu", 1, 1) as ranks, toy_model(ranks, config) as model:
        inside(ranks, fault)
        with pytest.raises(RunError, match=message):
            StepChecks(ranks, config, model).check_native_engine()
