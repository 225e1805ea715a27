"""An agent that calls an engine on a GPU."""

import pytest
from test_program_runs import train_and_keep_samples, trained_ids, with_agent

from support.runs import column, read_rows
from verl_like.controller import ResourcePool

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("cluster")
def test_an_agent_trains_while_the_engine_takes_turns_with_the_trainer(tmp_path):
    changes = {
        "trainer.device": "cuda",
        "trainer.v1.trainer_mode": "colocate_async",
        "trainer.total_training_steps": 3,
        "A.actor.fsdp_config.dtype": "bfloat16",
        "A.actor.use_torch_compile": False,
        "A.rollout.n": 32,
        "A.rollout.agent.processes": 4,
    }
    with ResourcePool("cuda", 1, 1) as gpu:
        steps, samples = train_and_keep_samples(gpu, with_agent(tmp_path, changes))
    sampled = read_rows(tmp_path / "sampled.jsonl")
    assert all(ids in sampled for ids in trained_ids(samples[3]))
    assert column(steps, "tools/agent/errors") == [0, 0, 0]
    assert steps[1]["training/rollout_log_probs_diff_mean"] < 0.05
