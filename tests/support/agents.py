"""Tools and loops as users write them for verl."""

import asyncio
import json
import os
import random
import sys
import threading
import time

from verl_like import compat

compat.install()

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register  # noqa: E402
from verl.interactions.base import BaseInteraction  # noqa: E402
from verl.tools.base_tool import BaseTool  # noqa: E402
from verl.tools.gsm8k_tool import Gsm8kTool  # noqa: E402
from verl.tools.schemas import ToolResponse  # noqa: E402


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def tool_file(folder, class_name, name=None, **config):
    schema = {"tool_schema": {"type": "function", "function": {"name": name}}} if name else {}
    (folder / "tools.yaml").write_text(json.dumps({"tools": [{"class_name": class_name, "config": config} | schema]}))
    return str(folder / "tools.yaml")


class Probe(BaseTool):
    """It does what its arguments say."""

    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.live, self.most, self.unblocked = set(), 0, threading.Event()

    async def create(self, instance_id=None, **keywords):
        self.live.add(instance_id)
        self.most, self.given = max(self.most, len(self.live)), keywords
        return instance_id, ToolResponse()

    async def execute(self, instance_id, parameters, **keywords):
        if parameters.get("fail"):
            raise ConnectionError("down")
        if parameters.get("exit"):
            sys.exit(3)
        if parameters.get("block"):
            self.unblocked.wait(60)
        await asyncio.sleep(parameters.get("sleep", 0))
        return ToolResponse(text=parameters.get("say", "ok")), 0.5, {}

    async def release(self, instance_id, **keywords):
        self.live.remove(instance_id)


class OldTool(BaseTool):
    """In the form of verl 0.5."""

    async def create(self, instance_id=None, secret=None):
        self.secret = secret
        return instance_id

    async def execute(self, instance_id, parameters, **keywords):
        return f"it is {self.secret}", 0.0, {}


class Notebook(BaseTool):
    """In the form of verl 0.9: it takes no instance id, and keeps its state with the episode."""

    async def create(self, **keywords):
        return "id", ToolResponse()

    async def execute(self, instance_id, parameters, **keywords):
        data = keywords["agent_data"]
        data.extra_fields.setdefault("notes", []).append([data.assistant_turns, len(data.messages), data.image_data])
        return ToolResponse(text=data.messages[-1]["tool_calls"][0]["function"]["name"]), None, {}


class Game(BaseInteraction):
    """It does what the model's last message says, and repeats any other."""

    async def generate_response(self, instance_id, messages, **keywords):
        said = messages[-1]["content"]
        if said == "raise" or self.config.get("broken"):
            raise ValueError("\x1b[2Jno such move")
        if said == "exit":
            sys.exit(3)
        if said == "hang":
            await asyncio.sleep(60)
        if said == "nothing":
            return None
        return said == "right", self.config.get("reply", said), float(said == "right"), {}


def game_file(folder, **config):
    (folder / "game.yaml").write_text(
        json.dumps({"interaction": [{"class_name": f"{__name__}.Game", "config": config}]})
    )
    return str(folder / "game.yaml")


class LoggedTool(Gsm8kTool):
    async def execute(self, instance_id, parameters, **keywords):
        time.sleep(random.random() / 10)
        with open(self.config["log"], "a") as file:
            print(os.environ["RANK"], file=file)
        return await super().execute(instance_id, parameters, **keywords)


class TimedTool(Gsm8kTool):
    """It logs its rank with 1 when a call starts, and with -1 when it ends."""

    async def execute(self, instance_id, parameters, **keywords):
        with open(self.config["log"], "a", buffering=1) as file:
            file.write(f"{os.environ['RANK']} 1\n")
            await asyncio.sleep(0.2)
            file.write(f"{os.environ['RANK']} -1\n")
        return ToolResponse(text="ok"), 0.0, {}


@register("twice")
class Twice(AgentLoopBase):
    """It gives each episode a prompt of its own, generates twice, and scores itself; some episodes stay empty."""

    async def run(self, sampling_params, **row):
        prompt = await self.apply_chat_template(row["raw_prompt"])
        first = await self.server_manager.generate(
            "id", prompt_ids=prompt, sampling_params=sampling_params | {"max_tokens": 2}
        )
        prompt = prompt + first.token_ids
        if row["index"] % 4 == 0:
            return AgentLoopOutput(prompt_ids=prompt, response_ids=[], response_mask=[], num_turns=1, metrics={})
        second = await self.server_manager.generate("id", prompt_ids=prompt, sampling_params=sampling_params)
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=second.token_ids,
            response_mask=[1] * len(second.token_ids),
            response_logprobs=second.log_probs,
            reward_score=second.token_ids[0] / self.config.reward_scale,
            num_turns=2,
            metrics={},
        )


class Interleaved(AgentLoopBase):
    """Between two turns of its first sequence, it draws a second. The row gives the score of each."""

    async def run(self, sampling_params, **row):
        async def extended(ids):
            return ids + await self.server_manager.generate("id", prompt_ids=ids, sampling_params=sampling_params)

        first = await extended([1, 10])
        second = await extended([1, 11])
        first = await extended(first)
        return [
            AgentLoopOutput(
                prompt_ids=ids[:2], response_ids=ids[2:], response_mask=[1] * len(ids[2:]), reward_score=score
            )
            for ids, score in zip((first, second), row["extra_info"]["scores"], strict=True)
        ]


def gsm8k_rows(rows):
    given = {"tools_kwargs": {"calc_gsm8k_reward": {"create_kwargs": {"ground_truth": "3"}}}}
    user = {"interaction_kwargs": {"name": "gsm8k", "ground_truth": "3"}}
    return [row | {"extra_info": row["extra_info"] | given | user} for row in rows]
