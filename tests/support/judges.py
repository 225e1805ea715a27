"""Runs with a tiny judge on our own engines."""

from functools import cache

import torch

from support.models import tiny
from support.runs import column, read_rows, toy_settings, train
from verl_like.data.tokenizer import Tokenizer
from verl_like.models.plain import plain_model

TOKENS = 5
# It asks the same question in both of the ways that functions for verl do.
AS_FOR_VERL = f"""
import aiohttp

async def post(address, path, body):
    async with aiohttp.request("POST", f"http://{{address}}{{path}}", json=body) as reply:
        return await reply.json()

async def compute_score(solution_str, ground_truth, reward_router_address, reward_model_tokenizer, **rest):
    messages = [{{"role": "user", "content": f"Grade {{ground_truth}}: {{len(solution_str)}}"}}]
    body = {{"model": "any", "messages": messages, "temperature": 0, "max_tokens": {TOKENS}}}
    chat = await post(reward_router_address, "/v1/chat/completions", body)
    ids = reward_model_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    body = {{"input_ids": ids, "sampling_params": {{"temperature": 0, "max_new_tokens": {TOKENS}}}}}
    generated = await post(reward_router_address, "/generate", body)
    return {{
        "score": sum(generated["output_ids"]) % 7 + len(solution_str) % 3,
        "question": messages[0]["content"],
        "reply": chat["choices"][0]["message"]["content"],
        "reply_ids": generated["output_ids"],
    }}
"""


def judge_settings(folder, changes=None, reward=AS_FOR_VERL, judge=None):
    model = {"reward.reward_model.enable": True, "reward.reward_model.model_path": str(judge or tiny("llama", seed=3))}
    return toy_settings(folder, model | (changes or {}), reward)


@cache
def greedy_ids(folder, question):
    tokenizer = Tokenizer(folder)
    model = plain_model(folder)
    prompt = tokenizer.encode([tokenizer.render([{"role": "user", "content": question}])], [True])[0]
    ids = []
    while len(ids) < TOKENS and not (ids and ids[-1] in tokenizer.stop_ids):
        ids.append(int(model(torch.tensor([prompt + ids])).logits[0, -1, : tokenizer.vocabulary].argmax()))
    return ids


def check_the_judges_replies(ranks, folder, family, changes):
    check_replies_of(tiny(family, seed=3), ranks, folder, changes)


def check_replies_of(judge, ranks, folder, changes):
    """In two steps and a validation, they are the greedy ones that transformers gives for the model in `judge`."""
    dumps = {"rollout_data_dir": str(folder), "validation_data_dir": str(folder / "val"), "test_freq": 2}
    steps = train(ranks, judge_settings(folder, changes | {"trainer": dumps}, judge=judge))
    assert min(column(steps, "actor/grad_norm")) > 0
    tokenizer = Tokenizer(judge)
    rows = [row for name in ("1", "2", "val/2") for row in read_rows(folder / f"{name}.jsonl")]
    assert len(rows) == 16 + 16 + 7
    for row in rows:
        expected = greedy_ids(judge, row["question"])
        assert row["question"] == f"Grade {row['gts']}: {len(row['output'])}"
        assert row["reply_ids"] == expected
        assert row["reply"] == tokenizer.decode([token for token in expected if token not in tokenizer.stop_ids])
