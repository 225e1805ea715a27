"""One episode's access to the engine, and the check of what its loop returns."""

import copy
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import numpy as np

from verl_like.agents.episode import Call, Episode, Task
from verl_like.agents.loops import AgentLoopBase, AgentLoopOutput, TokenOutput
from verl_like.agents.toolbox import Toolbox
from verl_like.errors import InputError
from verl_like.rollout.engine import Completion, FinishReason, Request, Sampling, seeds_of


class Session:
    """What loops know as `server_manager`."""

    def __init__(
        self, toolbox: Toolbox, task: Task, max_length: int, complete: Callable[[Request], Awaitable[Completion]]
    ) -> None:
        self.toolbox = toolbox
        self.task = task
        self._max_length = max_length
        self._complete = complete
        self.budget = min(task.max_tokens, max_length - len(task.prompt_ids))
        self.calls: list[Call] = []
        self.finish_reason: FinishReason = "stop"
        self._turn = 0

    async def run(self, make_loop: Callable[[str, "Session"], AgentLoopBase]) -> Episode:
        loop = make_loop(self.task.agent, self)
        sampling = self.task.sampling
        row = copy.deepcopy(self.task.row)
        parameters = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or -1}
        if next(iter(inspect.signature(loop.run).parameters)) == "messages":  # verl 0.5
            return self._episode(await loop.run(row["raw_prompt"], parameters))  # type: ignore[call-arg]
        return self._episode(await loop.run(parameters, **row))

    def prompt_ids(self, messages: list[dict[str, Any]], tools: Any = None) -> list[int]:
        if messages == self.task.row["raw_prompt"] and self.task.images:
            return self.task.prompt_ids.tolist()
        tokenizer = self.toolbox.tokenizer
        return tokenizer.encode([tokenizer.render(messages, tools=tools)], [True])[0]

    async def generate(
        self, request_id: Any = None, *, prompt_ids: list[int], sampling_params: dict[str, Any], **unused: Any
    ) -> TokenOutput:
        """With the row's images, if it has any."""
        task, ids = self.task, np.array(prompt_ids, np.int32)
        given = {name: value for name, value in sampling_params.items() if value is not None}
        room = min(given.get("max_tokens", given.get("max_new_tokens", task.max_tokens)), self._max_length - len(ids))
        if room < 1:
            self.finish_reason = "length"
            return TokenOutput([], [], "length")
        self._check_images(ids)
        own = task.sampling
        temperature, top_k = given.get("temperature", own.temperature), max(given.get("top_k", own.top_k), 0)
        sampling = Sampling(temperature, top_k, given.get("top_p", own.top_p), own.ignore_eos)
        seed = seeds_of((task.seed, self._turn), 1)[0] if self._turn else task.seed
        self._turn += 1
        request = Request(task.id, ids, room, sampling, seed, task.log_probs, task.images)
        ended = await self._complete(replace(request, log_probs=task.log_probs or bool(given.get("logprobs"))))
        self.finish_reason = ended.finish_reason
        log_probs = None if ended.log_probs is None else ended.log_probs.tolist()
        return TokenOutput(ended.token_ids.tolist(), log_probs, ended.finish_reason)

    def _check_images(self, ids: np.ndarray) -> None:
        if self.task.images and not np.array_equal(ids[: len(self.task.prompt_ids)], self.task.prompt_ids):
            raise InputError(f"The agent loop {self.task.agent} changed a prompt with images; it may only extend it.")

    def _episode(self, output: AgentLoopOutput) -> Episode:
        prompt, ids = np.array(output.prompt_ids, np.int32), np.array(output.response_ids, np.int32)
        mask = np.array(output.response_mask, bool)
        log_probs = np.array(output.response_logprobs or np.full(len(ids), np.nan), np.float32)
        if not len(ids) == len(mask) == len(log_probs) or not 0 < len(prompt) < self._max_length:
            raise InputError(
                f"The agent loop {self.task.agent} returned a prompt of {len(prompt)} tokens, and {len(ids)} ids with "
                f"{len(mask)} mask entries and {len(log_probs)} log-probs."
            )
        self._check_images(prompt)
        limit = min(self.task.max_tokens, self._max_length - len(prompt))
        return Episode(
            id=self.task.id,
            token_ids=ids[:limit],
            log_probs=np.where(mask, log_probs, np.nan)[:limit],
            finish_reason="length" if len(ids) > limit else self.finish_reason,
            prompt_ids=prompt,
            mask=mask[:limit],
            num_turns=output.num_turns,
            reward=output.reward_score,
            extra_fields=output.extra_fields,
            calls=self.calls,
        )
