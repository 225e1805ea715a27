"""One episode's access to the engine, and the check of what its loop returns."""

import copy
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import numpy as np

from verl_like.agents.episode import Call, Episode, Task
from verl_like.agents.loops import AgentLoopBase, AgentLoopOutput, TokenOutput
from verl_like.agents.reply_images import EpisodeImages
from verl_like.agents.toolbox import Toolbox
from verl_like.data.tokenizer import Messages
from verl_like.errors import InputError, RunError, users_traceback
from verl_like.rewards.outcome import plain
from verl_like.rollout.engine import Completion, FinishReason, Request, seeds_of
from verl_like.rollout.extras import extras_of_sequence


class Session:
    """What loops know as `server_manager`."""

    def __init__(
        self, toolbox: Toolbox, task: Task, max_length: int, complete: Callable[[Request], Awaitable[Completion]]
    ) -> None:
        self.toolbox = toolbox
        self.task = task
        self.max_length = max_length
        self._complete = complete
        self._turn = 0
        self._turns: list[tuple[np.ndarray, Completion]] = []  # each one's prompt, and what was drawn
        self._images = EpisodeImages(toolbox.tokenizer, task.images)
        self.budget = min(task.max_tokens, max_length - len(task.prompt_ids))
        # The built-in loops fill these in for the episode.
        self.calls: list[Call] = []
        self.messages: Messages = []
        self.broken_by: Call | None = None
        self.finish_reason: FinishReason = "stop"
        self.reward: float | dict[str, Any] | None = None  # in any form that a reward function may return
        self.notes: list[str] = []

    async def run(self, make_loop: Callable[[str, "Session"], AgentLoopBase]) -> Episode:
        row = copy.deepcopy(self.task.row)
        try:
            loop = make_loop(self.task.agent, self)
            first_parameter = next(iter(inspect.signature(loop.run).parameters))
            if first_parameter == "messages":  # verl 0.5
                output = await loop.run(row["raw_prompt"], self._sampling_params())  # type: ignore[call-arg]
            else:
                output = await loop.run(self._sampling_params(), **row)
        except SystemExit as error:  # it would end the event loop, and every other episode would wait for ever
            raise RunError(f"The agent loop {self.task.agent} tried to exit:\n{users_traceback(error)}") from None
        return self._episode(list(output) if isinstance(output, list | tuple) else [output])

    def prompt_ids(self, messages: Messages, tools: Any = None) -> list[int]:
        """Special tokens in the replies that a loop has added to the row's messages stay text."""
        from_row = self.task.row["raw_prompt"]
        if messages == from_row and self.task.images:
            return self.task.prompt_ids.tolist()
        tokenizer = self.toolbox.tokenizer
        chat = []
        model_has_spoken = False
        for message in messages:
            is_reply = message["role"] == "tool" or (message["role"] == "user" and model_has_spoken)
            if is_reply and isinstance(message["content"], str) and message not in list(from_row):
                message = message | {"content": tokenizer.as_text(message["content"])}
            model_has_spoken = model_has_spoken or message["role"] == "assistant"
            chat.append(message)
        return tokenizer.encode([tokenizer.render(chat, tools=tools)], [True])[0]

    async def generate(
        self,
        request_id: Any = None,
        *,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        seed: int | None = None,
        image_data: list[Any] | None = None,
        **unused: Any,
    ) -> TokenOutput:
        """With the row's images, if it has any. `image_data` lists those, and then any that the loop has added."""
        task = self.task
        ids = np.array(prompt_ids, np.int32)
        parameters = {name: value for name, value in sampling_params.items() if value is not None}
        max_tokens = parameters.pop("max_new_tokens", task.max_tokens)  # SGLang's name
        max_tokens = min(parameters.pop("max_tokens", max_tokens), self.max_length - len(ids))
        if max_tokens < 1:
            self.finish_reason = "length"
            return TokenOutput([], [], "length")
        self._check_images(ids)
        request = Request(
            id=task.id,
            prompt_ids=ids,
            max_tokens=max_tokens,
            sampling=task.sampling.with_parameters(parameters),
            seed=self._next_seed() if seed is None else seed,
            log_probs=task.log_probs or bool(parameters.get("logprobs")),
            images=self._images.for_request(ids, image_data),
        )
        completion = await self._complete(request)
        self._turns.append((ids, completion))
        self.finish_reason = completion.finish_reason
        log_probs = None if completion.log_probs is None else completion.log_probs.tolist()
        return TokenOutput(completion.token_ids.tolist(), log_probs, completion.finish_reason)

    def _sampling_params(self) -> dict[str, Any]:
        """The five that verl gives a loop, and the others where they are set."""
        sampling = self.task.sampling
        parameters: dict[str, Any] = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "repetition_penalty": sampling.repetition_penalty,
            "logprobs": self.task.log_probs,
        }
        if sampling.min_p:
            parameters["min_p"] = sampling.min_p
        if sampling.stop:
            parameters["stop"] = list(sampling.stop)
        if sampling.stop_token_ids:
            parameters["stop_token_ids"] = list(sampling.stop_token_ids)
        return parameters

    def _next_seed(self) -> int:
        turn = self._turn
        self._turn += 1
        return seeds_of((self.task.seed, turn), 1)[0] if turn else self.task.seed

    def _check_images(self, ids: np.ndarray) -> None:
        if self.task.images and not np.array_equal(ids[: len(self.task.prompt_ids)], self.task.prompt_ids):
            raise InputError(f"The agent loop {self.task.agent} changed a prompt with images; it may only extend it.")

    def _episode(self, outputs: list[AgentLoopOutput]) -> Episode:
        if not outputs or not all(isinstance(output, AgentLoopOutput) for output in outputs):
            raise InputError(f"The agent loop {self.task.agent} must return an AgentLoopOutput, or a list of them.")
        last = outputs[-1]
        if any(output.reward_score not in (None, last.reward_score) for output in outputs):
            raise InputError(
                f"The agent loop {self.task.agent} returned sequences with different reward_scores. An episode has "
                "one score, which is that of its last sequence."
            )
        sequences = [self._sequence(output) for output in outputs]
        *earlier, final = [sequence for sequence in sequences if sequence.mask.any()] or sequences[-1:]
        return replace(
            final,
            earlier=tuple(earlier),
            num_turns=last.num_turns,
            reward=last.reward_score if self.reward is None else self.reward,
            extra_fields=plain(last.extra_fields),  # a tool may have left a live connection in them
            calls=self.calls,
            messages=self.messages,
            broken_by=self.broken_by,
            notes=self.notes,
        )

    def _sequence(self, output: AgentLoopOutput) -> Episode:
        prompt_ids = np.array(output.prompt_ids, np.int32)
        ids = np.array(output.response_ids, np.int32)
        mask = np.array(output.response_mask, bool)
        log_probs = np.array(output.response_logprobs or np.full(len(ids), np.nan), np.float32)
        lengths_agree = len(ids) == len(mask) == len(log_probs)
        if not lengths_agree or not 0 < len(prompt_ids) < self.max_length:
            raise InputError(
                f"The agent loop {self.task.agent} returned a prompt of {len(prompt_ids)} tokens, and {len(ids)} ids "
                f"with {len(mask)} mask entries and {len(log_probs)} log-probs."
            )
        rewards = None if output.turn_rewards is None else np.array(output.turn_rewards, np.float32)
        if rewards is not None and (len(rewards) != len(ids) or not np.isfinite(rewards).all()):
            raise InputError(f"The agent loop {self.task.agent} must return one finite turn reward for each token.")
        self._check_images(prompt_ids)
        limit = min(self.task.max_tokens, self.max_length - len(prompt_ids))
        images = self._images.added(np.concatenate([prompt_ids, ids]), (output.multi_modal_data or {}).get("image"))
        end = len(prompt_ids) + min(limit, len(ids))
        while images and images[-1].end >= end:  # an image that the limit cuts, or that no token follows
            limit = min(limit, max(images.pop().start - len(prompt_ids), 0))
        extras: dict[str, Any] = extras_of_sequence(prompt_ids, ids[:limit], self._turns)
        return Episode(
            id=self.task.id,
            token_ids=ids[:limit],
            log_probs=np.where(mask, log_probs, np.nan)[:limit],
            finish_reason="length" if len(ids) > limit else self.finish_reason,
            prompt_ids=prompt_ids,
            mask=mask[:limit],
            num_turns=0,
            reward=None,
            extra_fields={},
            calls=[],
            turn_rewards=None if rewards is None else rewards[:limit],
            images=tuple(image.encoded for image in images),
            images_start=images[0].start if images else 0,
            **extras,
        )
