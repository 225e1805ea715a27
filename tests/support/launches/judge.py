"""A tiny judge, and a function that reads its reply."""

from support.models import tiny
from support.runs import column

FUNCTION = """
import aiohttp

async def compute_score_fapo(solution_str, reward_router_address, reward_model_tokenizer, **rest):
    body = {"model": "judge", "messages": [{"role": "user", "content": solution_str}], "max_tokens": 4}
    async with aiohttp.request("POST", f"http://{reward_router_address}/v1/chat/completions", json=body) as sent:
        reply = await sent.json()
    score = sum(reply["choices"][0]["message"]["content"].encode()) % 5
    return {"score": score, "acc": score, "judge_tokens": reply["usage"]["completion_tokens"]}
"""


def changes(config, folder, cleanups):
    (folder / "judged.py").write_text(FUNCTION)
    return [
        f"reward.reward_model.model_path={tiny('llama', seed=3)}",
        f"reward.custom_reward_function.path={folder}/judged.py",
    ]


def check(steps):
    assert min(column(steps, "reward/judge_tokens/mean")) >= 1
    assert min(column(steps, "actor/grad_norm")) > 0
