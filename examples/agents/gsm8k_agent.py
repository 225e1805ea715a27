"""An agent for GSM8K, as one would write it for OpenAI's API. It works with a tool, and then checks itself afresh."""

import json
from typing import Any

from openai import AsyncOpenAI, BadRequestError

from verl_like.rewards.scorers import gsm8k

MOST_ROUNDS = 4
CHECK = "A first attempt follows. Check it, and give your own answer in the same form."
MULTIPLY: Any = {
    "type": "function",
    "function": {
        "name": "multiply",
        "description": "Multiplies two numbers.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
            "required": ["a", "b"],
        },
    },
}


async def run(client: AsyncOpenAI, row: dict[str, Any]) -> dict[str, float]:
    truth = row["reward_model"]["ground_truth"]
    attempt = await solve(client, row["raw_prompt"])
    question = row["raw_prompt"][-1]["content"]
    answer = await solve(client, [{"role": "user", "content": f"{question}\n\n{CHECK}\n\n{attempt[-400:]}"}])
    return {"score": gsm8k.compute_score(answer, truth), "first_attempt": gsm8k.compute_score(attempt, truth)}


async def solve(client: AsyncOpenAI, messages: list[Any]) -> str:
    for _ in range(MOST_ROUNDS):
        try:
            completion = await client.chat.completions.create(model="policy", messages=messages, tools=[MULTIPLY])
        except BadRequestError as error:
            if error.code != "context_length_exceeded":
                raise
            break
        message = completion.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        replies = [{"role": "tool", "tool_call_id": call.id, "content": reply_to(call)} for call in message.tool_calls]
        messages = [*messages, message, *replies]
    return ""


def reply_to(call: Any) -> str:
    """A mistake of the model is answered. If it raised, the episode would be left out, and teach nothing."""
    if call.function.name != "multiply":
        return "Error: the only tool is multiply."
    arguments = json.loads(call.function.arguments)
    try:
        return f"{float(arguments['a']) * float(arguments['b']):.15g}"
    except (KeyError, TypeError, ValueError, OverflowError):
        return "Error: a and b must be numbers."
