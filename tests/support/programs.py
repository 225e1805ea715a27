"""Agents and environments as users write them. The agents' processes import this, so it needs no torch."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import openai


def user(text):
    return {"role": "user", "content": text}


async def summarising(client, row):
    """Two calls on one history, and two on a rewritten one. It logs the ids that the endpoint says were sampled."""
    sampled = []

    async def ask(messages):
        options = {"max_tokens": 4, "temperature": 0.3, "extra_body": {"return_token_ids": True}}
        (choice,) = (await client.chat.completions.create(model="gpt", messages=messages, **options)).choices
        sampled.extend(choice.token_ids)
        return choice.message

    messages = list(row["raw_prompt"])
    messages += [await ask(messages), user("More")]
    last = await ask(messages)
    messages = [{"role": "system", "content": "Be brief"}, user(last.content[:1])]
    messages += [await ask(messages), user("End")]
    await ask(messages)
    with open(row["log"], "a") as file:
        print(json.dumps(sampled), file=file)
    return {"score": sum(sampled) / 1000, "has_torch": "torch" in sys.modules}


async def as_the_row_says(client, row):
    await client.chat.completions.create(model="gpt", messages=row["raw_prompt"])
    match row["extra_info"]["do"]:
        case "raise":
            raise ValueError("no such page")
        case "exit":
            sys.exit(3)
        case "crash":
            os._exit(7)
        case "sleep":
            await asyncio.sleep(600)
        case "spin":
            while True:
                pass
        case "talk":
            while True:
                await client.chat.completions.create(model="gpt", messages=[user("Again")])
        case "text":
            return "good"
        case "none":
            return None
        case "own client":
            await client.close()
            async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as own:
                await own.models.list()
    return 1.0


def blocking(client, row):
    client.chat.completions.create(model="gpt", messages=row["raw_prompt"])
    if row["extra_info"]["do"] == "sleep":
        Path(row["extra_info"]["pid_file"]).write_text(str(os.getpid()))
        time.sleep(600)
    return 2.0


class Counting:
    """Each action is a number, and is its own reward. 0 ends the game, and 9 makes it forget its history."""

    def reset(self, row):
        self.closed_file = row["extra_info"].get("closed_file")
        return "Count!", {}

    def step(self, action):
        observation = [user("Anew")] if action == "9" else f"Saw {action}"
        return observation, float(action), action == "0", False, {"last": int(action), "text": "a"}

    def close(self):
        if self.closed_file:
            Path(self.closed_file).touch()


class Letters:
    """Three turns, each rewarded by its share of small letters."""

    async def reset(self, row):
        self.turns = 0

    async def step(self, action):
        self.turns += 1
        return "Go on", sum(map(str.islower, action)) / 4, self.turns == 3
