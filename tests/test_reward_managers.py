"""Users' reward manager classes in verl's two forms, and the built-in `rate_limited`."""

import contextlib
import time

import pytest

from support.models import tiny
from support.rewards import chat_reply, outcomes_of, serving
from support.runs import read_rows, toy_settings, train
from verl_like.commands import rescore
from verl_like.config.load import load_part
from verl_like.errors import InputError
from verl_like.rewards.outcome import Attempt
from verl_like.rewards.pool import RewardPool

OLD = """
from collections import defaultdict
import torch
from verl import DataProto
from verl.workers.reward_manager import register
from verl.workers.reward_manager.abstract import AbstractRewardManager

def compute_score(solution_str, ground_truth, factor):
    return factor * len(solution_str) + ground_truth

@register("mine")
class Mine(AbstractRewardManager):
    def __init__(self, tokenizer, num_examine, compute_score=None, reward_fn_key="data_source", bonus=0):
        self.tokenizer, self.compute_score, self.key, self.bonus = tokenizer, compute_score, reward_fn_key, bonus

    def __call__(self, data: DataProto, return_dict=False):
        rewards = torch.zeros_like(data.batch["responses"], dtype=torch.float32)
        extras = defaultdict(list)
        for index in range(len(data)):
            item = data[index]
            width = item.batch["prompts"].shape[-1]
            prompt = item.batch["prompts"][-item.batch["attention_mask"][:width].sum() :]
            length = item.batch["attention_mask"][width:].sum()
            text = self.tokenizer.decode(item.batch["responses"][:length], skip_special_tokens=True)
            truth = item.non_tensor_batch["reward_model"]["ground_truth"]
            rewards[index, length - 1] = self.compute_score(text, truth) + self.bonus
            extras["seen"].append([self.tokenizer.decode(prompt), item.non_tensor_batch[self.key]])
            extras["group_size"].append((data.non_tensor_batch["uid"] == item.non_tensor_batch["uid"]).sum())
        return {"reward_tensor": rewards, "reward_extra_info": extras} if return_dict else rewards
"""
NEW = """
import aiohttp
from verl.experimental.reward_loop.reward_manager.base import RewardManagerBase

class Mine(RewardManagerBase):
    async def run_single(self, data):
        item = data[-1:][0]
        text = await self.loop.run_in_executor(None, self.tokenizer.decode, item.batch["responses"], True)
        url = f"http://{self.reward_router_address}/v1/chat/completions"
        async with aiohttp.request("POST", url, json={"messages": [{"role": "user", "content": text}]}) as reply:
            length = int((await reply.json())["choices"][0]["message"]["content"])
        columns = item.non_tensor_batch
        facts = [self.config.data.train_batch_size, columns["__num_turns__"], columns["extra_info"]["index"]]
        return {"reward_score": length, "reward_extra_info": {"facts": facts}}
"""


def test_an_old_manager_scores_the_batch_and_its_dump_can_be_scored_again(pool, tmp_path, capsys):
    own = {"reward_model.reward_manager": "mine", "custom_reward_function.reward_kwargs.factor": 2}
    changes = own | {"+reward_model.reward_kwargs.bonus": 100, "trainer.rollout_data_dir": str(tmp_path)}
    train(pool(1), toy_settings(tmp_path, changes, OLD))
    rows = read_rows(tmp_path / "2.jsonl")
    assert len(rows) == 16
    for row in rows:
        assert row["score"] == 2 * len(row["output"]) + row["gts"] + 100
        assert (row["seen"][1], row["group_size"]) == ("toy", 4)
        assert f"Say {'a' * (row['gts'] % 5)}{row['gts']}" in row["seen"][0]

    own |= {"custom_reward_function.path": tmp_path / "reward.py", "actor_rollout_ref.model.path": tiny()}
    arguments = [f"{key}={value}" for key, value in own.items()]
    assert rescore.main([f"{tmp_path}/2.jsonl", *arguments, "+reward.reward_kwargs.bonus=100"]) == 0
    assert "16 responses, 0 changed" in capsys.readouterr().out


@pytest.mark.slow
def test_a_new_manager_scores_each_response_and_reaches_the_judge(pool, tmp_path):
    with serving(lambda body, request: chat_reply(str(len(body["messages"][0]["content"])))) as address:
        changes = {
            "reward.reward_manager": {"source": "importlib", "name": "Mine", "module.path": f"{tmp_path}/reward.py"},
            "reward.custom_reward_function.path": None,
            "reward.judge.url": address,
            "trainer.rollout_data_dir": str(tmp_path),
        }
        train(pool(1), toy_settings(tmp_path, changes, NEW))
    rows = read_rows(tmp_path / "2.jsonl")
    assert [(row["score"], row["facts"]) for row in rows] == [(len(row["output"]), [4, 2, row["gts"]]) for row in rows]
    assert len(rows) == 16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward.reward_manager.name": "dappo"}, r"name=dappo is not among .* \(none\).* naive, dapo"),
        ({"reward.reward_manager.name": "dappo", "reward.custom_reward_function.path": None}, "are naive, dapo"),
        ({"reward.reward_manager": {"name": "Mine", "source": "importlib"}}, "does not define Mine"),
    ],
)
def test_an_unknown_manager_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train(None, toy_settings(tmp_path, changes | {"trainer.check_models": False}))


@pytest.mark.parametrize(
    ("limits", "most_at_once", "seconds"),
    [
        ({}, 1, 0),
        ({"max_concurrent": 100}, 8, 0),
        ({"max_concurrent": 100, "max_rpm": 600}, None, 0.1),
        ({"max_rpm": 60_000, "max_tpm": 6000, "estimated_tokens_per_request": 10}, 1, 0.1),
    ],
)
def test_rate_limited_bounds_the_calls_at_once_and_in_a_minute(tmp_path, limits, most_at_once, seconds):
    (tmp_path / "reward.py").write_text(
        "import asyncio, time\n"
        "running = 0\n"
        "async def compute_score(ground_truth):\n"
        "    global running\n"
        "    running += 1\n"
        "    extras = {'running': running, 'at': time.time()}\n"
        "    await asyncio.sleep(ground_truth)\n"
        "    running -= 1\n"
        "    return {'score': 1} | extras\n"
    )
    settings = {"reward_manager.name": "rate_limited", "custom_reward_function.path": f"{tmp_path}/reward.py"}
    config = load_part({"reward": settings | limits | {"num_workers": 1}}).reward
    assert (config.on_error, config.on_timeout, config.on_outage) == ("zero", "zero", "skip")
    attempt = Attempt("row 1", "toy", "text", 1 if most_at_once == 8 else 0.01, {})
    with contextlib.closing(RewardPool(config)) as rewards:
        submitted_at = time.time()
        outcomes = outcomes_of(rewards, [attempt] * 8)
    assert most_at_once in (None, max(outcome.extras["running"] for outcome in outcomes))
    assert outcomes[-1].extras["at"] - submitted_at >= 6 * seconds
