"""A judge that takes turns with the policy on one GPU: each sleeps while the other works."""

import pytest

from support.judges import check_the_judges_replies
from verl_like.controller import ResourcePool

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("engine", "mode"), [("native", "colocate_async"), ("vllm", "sync")])
def test_the_judge_answers_as_transformers_does_after_each_sleep(cluster, tmp_path, messages, engine, mode):
    changes = {
        "trainer.device": "cuda",
        "trainer.v1.trainer_mode": mode,
        "A.actor.fsdp_config.dtype": "bfloat16",
        "A.actor.use_torch_compile": False,
        "A.rollout": {"name": engine, "free_cache_engine": True, "max_num_seqs": 16},
        "reward.reward_model.rollout": {"dtype": "float32", "max_num_seqs": 16},
    }
    with ResourcePool("cuda", 1, 1) as ranks:
        check_the_judges_replies(ranks, tmp_path, "llama", changes)
    (judge,) = [line for line in messages.text.splitlines() if line.startswith("Judge:")]
    print(judge)
    assert "asleep during training" in judge
