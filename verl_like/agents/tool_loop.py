"""The built-in loops. Sampled ids are kept as they are, and replies are appended with a mask of 0."""

import asyncio
import math
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

from verl_like.agents import hermes
from verl_like.agents.episode import Call
from verl_like.agents.guard import BadCall
from verl_like.agents.loops import AgentLoopBase, AgentLoopOutput
from verl_like.agents.session import Session
from verl_like.agents.tools import resolved, use
from verl_like.data.rows import cut_span
from verl_like.data.tokenizer import Messages


class SingleTurnLoop(AgentLoopBase):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        prompt = self.server_manager.task.prompt_ids.tolist()
        said = await self.server_manager.generate(prompt_ids=prompt, sampling_params=sampling_params)
        mask = [1] * len(said)
        return AgentLoopOutput(
            prompt_ids=prompt, response_ids=said, response_mask=mask, response_logprobs=said.log_probs, num_turns=2
        )


class ToolLoop(AgentLoopBase):
    server_manager: Session

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        self._toolbox = self.server_manager.toolbox
        self._row = row
        self._fields: dict[str, list[float]] = {"tool_rewards": [], "turn_scores": []}
        self._messages: Messages = list(row["raw_prompt"])
        self._instance: str | None = None
        try:
            return await self._turns(sampling_params)
        finally:
            if self._instance is not None:
                await self._ask_user("finalize_interaction", self._instance)

    async def _turns(self, sampling_params: dict[str, Any]) -> AgentLoopOutput:
        session, limits, tokenizer = self.server_manager, self._toolbox.config, self._toolbox.tokenizer
        prompt, rounds = session.task.prompt_ids.tolist(), 0
        ids: list[int] = []
        mask: list[int] = []
        log_probs: list[float] = []
        while True:
            wanted = sampling_params | {"max_tokens": session.budget - len(ids)}
            said = await session.generate(prompt_ids=prompt + ids, sampling_params=wanted)
            ids += said
            mask += [1] * len(said)
            log_probs += said.log_probs or [math.nan] * len(said)
            was_last = rounds + 1 == limits.max_assistant_turns or rounds == limits.max_user_turns
            if was_last or said.stop_reason != "stop":
                break
            if not (replies := await self._replies(tokenizer.decode(said[:-1], special_tokens=True))):
                break
            observed = tokenizer.after_turn(replies)
            if len(ids) + len(observed) >= session.budget:
                session.finish_reason = "length"
                break
            ids += observed
            mask += [0] * len(observed)
            log_probs += [math.nan] * len(observed)
            rounds += 1
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=ids,
            response_mask=mask,
            response_logprobs=log_probs,
            num_turns=2 * rounds + 2,
            extra_fields=dict(self._fields),
        )

    async def _replies(self, text: str) -> Messages:
        self._messages.append({"role": "assistant", "content": text})
        calls, most = hermes.calls_in(text) if self._toolbox.tools else [], self._toolbox.config.max_parallel_calls
        if calls:
            self.server_manager.calls += [Call("", "dropped")] * len(calls[most:])
            answers = await asyncio.gather(*map(self._call, calls[:most]))
            self._fields["tool_rewards"] += [reward for _, reward in answers if reward is not None]
            replies = [{"role": "tool", "content": self._shortened(reply)} for reply, _ in answers]
        else:
            said = await self._users_turn() if self._toolbox.interactions else None
            replies = [] if said is None else [{"role": "user", "content": said}]
        self._messages += replies
        return replies

    async def _call(self, call: str) -> tuple[str, float | None]:
        try:
            name, arguments = hermes.parsed(call)
            if name not in self._toolbox.tools:
                raise BadCall(f"there is no tool {name!r}; there are {', '.join(self._toolbox.tools)}")
        except BadCall as error:
            self.server_manager.calls.append(Call("", "mistake"))
            return f"Error: {error}", None
        given = self._row["tools_kwargs"].get(name) or {}
        result, record = await self._toolbox.guards["tool", name](
            partial(use, self._toolbox.tools[name], arguments, given)
        )
        self.server_manager.calls.append(record)
        return result if record.result == "ok" else (result, None)

    async def _users_turn(self) -> str | None:
        """None ends the episode, and so does an interaction that fails."""
        given = self._row["interaction_kwargs"]
        if self._instance is None:
            instance = uuid.uuid4().hex
            started, done = await self._ask_user("start_interaction", instance, **given)
            if not done:
                return None
            self._instance = started or instance
        answer, done = await self._ask_user("generate_response", self._instance, list(self._messages), **given)
        if not done:
            return None
        ends, text, score, *_ = answer
        if score is not None:
            self._fields["turn_scores"].append(float(score))
        return None if ends else str(text)

    async def _ask_user(self, method: str, /, *arguments: Any, **keywords: Any) -> tuple[Any, bool]:
        name = self._toolbox.interaction_name(self._row["interaction_kwargs"])

        async def work() -> Any:
            return await resolved(getattr(self._toolbox.interactions[name], method)(*arguments, **keywords))

        result, record = await self._toolbox.guards[method, name](work)
        if method == "generate_response" or record.result != "ok":
            self.server_manager.calls.append(replace(record, of_interaction=True))
        return result, record.result == "ok"

    def _shortened(self, reply: str) -> str:
        limit, side = self._toolbox.config.max_tool_response_length, self._toolbox.config.tool_response_truncate_side
        if len(reply) <= limit:
            return reply
        start, end = cut_span(len(reply), limit, side)
        return "...".join(filter(None, (reply[:start], "(truncated)", reply[end:])))
