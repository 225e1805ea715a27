"""The built-in loops. Sampled ids are kept as they are, and replies are appended with a mask of 0."""

import asyncio
import math
from functools import partial
from typing import Any

from verl_like.agents.agent_data import AgentData
from verl_like.agents.episode import Call
from verl_like.agents.formats.base import FunctionCall, WrittenCall
from verl_like.agents.loops import AgentLoopBase, AgentLoopOutput, TokenOutput
from verl_like.agents.session import Session
from verl_like.agents.simulated_user import SimulatedUser
from verl_like.agents.tool_calls import ToolReply, call_tool
from verl_like.data.rows import cut_span
from verl_like.data.tokenizer import Messages


class SingleTurnLoop(AgentLoopBase):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        prompt_ids = self.server_manager.task.prompt_ids.tolist()
        turn = await self.server_manager.generate(prompt_ids=prompt_ids, sampling_params=sampling_params)
        return AgentLoopOutput(
            prompt_ids=prompt_ids,
            response_ids=turn.token_ids,
            response_mask=[1] * len(turn.token_ids),
            response_logprobs=turn.log_probs,
            num_turns=2,
        )


class ToolLoop(AgentLoopBase):
    server_manager: Session

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        session = self.server_manager
        self._toolbox = session.toolbox
        self._config = session.toolbox.config
        self._tools = session.toolbox.selected(row["extra_info"])
        self._schemas = session.toolbox.schemas(row["extra_info"])
        extra_stop_ids = self._toolbox.parser.extra_stop_ids
        if self._tools and extra_stop_ids:
            stop_ids = [*sampling_params.get("stop_token_ids", ()), *extra_stop_ids]
            sampling_params = sampling_params | {"stop_token_ids": stop_ids}
        prompt_ids = session.task.prompt_ids.tolist()
        self._data = AgentData(
            messages=list(row["raw_prompt"]),
            tools_kwargs=row["tools_kwargs"],
            interaction_kwargs=row["interaction_kwargs"],
            prompt_ids=list(prompt_ids),
            encoded_images=session.task.encoded_images,
        )
        self._user = SimulatedUser(session, self._data) if self._toolbox.interactions else None
        try:
            while await self._round(sampling_params):
                pass
        finally:
            if self._user:
                await self._user.close()
        data = self._data
        session.messages = data.messages[len(row["raw_prompt"]) :]
        return AgentLoopOutput(
            prompt_ids=prompt_ids,
            response_ids=data.prompt_ids[len(prompt_ids) :],
            response_mask=data.response_mask,
            response_logprobs=data.response_logprobs,
            num_turns=1 + data.assistant_turns + data.user_turns,
            extra_fields=data.extra_fields | {"tool_rewards": data.tool_rewards, "turn_scores": data.turn_scores},
        )

    async def _round(self, sampling_params: dict[str, Any]) -> bool:
        """A turn of the model, and the replies to it. False if the episode has ended."""
        data = self._data
        before = data.prompt_ids.copy()
        turn = await self._generate(sampling_params)
        calls = self._read_turn(turn, before)
        if turn.stop_reason != "stop":
            return False
        is_last = data.assistant_turns == self._config.max_assistant_turns
        is_last = is_last or data.user_turns == self._config.max_user_turns
        if calls:
            most = 0 if is_last and not self._config.run_last_calls else self._config.max_parallel_calls
            self.server_manager.calls += [Call("", "dropped")] * len(calls[most:])
            replies = await self._tool_replies(calls[:most])
        else:
            replies = await self._user_replies()  # also to the last turn, which may earn a score
        if is_last or not replies:
            return False
        return self._add_replies(replies)

    async def _generate(self, sampling_params: dict[str, Any]) -> TokenOutput:
        data = self._data
        limited = sampling_params | {"max_tokens": self._tokens_left()}
        turn = await self.server_manager.generate(prompt_ids=data.prompt_ids, sampling_params=limited)
        data.prompt_ids += turn.token_ids
        data.response_ids = turn.token_ids
        data.response_mask += [1] * len(turn.token_ids)
        data.response_logprobs += turn.log_probs or [math.nan] * len(turn.token_ids)
        data.assistant_turns += 1
        return turn

    def _read_turn(self, turn: TokenOutput, prompt_ids: list[int]) -> list[WrittenCall]:
        """Add the turn to the messages, and return its calls."""
        most = self._config.max_parallel_calls
        parsed = self._toolbox.parser.parse(turn.token_ids, prompt_ids, self._schemas)
        message = parsed.message(most)
        if not parsed.calls and self._toolbox.skip_special_tokens and message["content"] == parsed.text:
            ids = turn.token_ids[:-1] if self._ends_with_stop_token() else turn.token_ids
            message["content"] = self._toolbox.tokenizer.decode(ids)
        self._data.tool_calls = [call.function for call in parsed.calls[:most] if call.function]
        self._data.messages.append(message)
        return parsed.calls

    def _ends_with_stop_token(self) -> bool:
        ids = self._data.response_ids
        return bool(ids) and ids[-1] in self._toolbox.tokenizer.stop_ids

    async def _tool_replies(self, calls: list[WrittenCall]) -> Messages:
        replies = await asyncio.gather(*(self._call(call.function) for call in calls))
        messages = []
        for call, reply in zip(calls, replies, strict=True):
            if reply.reward is not None:
                self._data.tool_rewards.append(reply.reward)
            message = {"role": "tool", "name": reply.tool, "content": self._shortened(reply.text)}
            if call.function and call.function.id:
                message["tool_call_id"] = call.function.id
            messages.append(message)
        return messages

    async def _call(self, call: FunctionCall | None) -> ToolReply:
        if call is None:
            self.server_manager.calls.append(Call("", "mistake"))
            return ToolReply("", f"Error: a call must be {self._toolbox.parser.format.form}", reward=None)
        if call.name not in self._tools:
            self.server_manager.calls.append(Call("", "mistake"))
            return ToolReply("", f"Error: there is no tool {call.name!r}; there are {', '.join(self._tools)}", 0.0)
        work = partial(call_tool, self._tools[call.name], call.arguments, self._data)
        result = await self._toolbox.limits["tool", call.name].run(work)
        self.server_manager.calls.append(result.call)
        if result.error is not None:
            return ToolReply(call.name, f"Error: {result.error}", reward=0.0)
        return result.returned

    def _shortened(self, reply: str) -> str:
        limit = self._config.max_tool_response_length
        if len(reply) <= limit:
            return reply
        start, end = cut_span(len(reply), limit, self._config.tool_response_truncate_side)
        parts = [reply[:start], "(truncated)", reply[end:]]
        return "...".join(part for part in parts if part)

    async def _user_replies(self) -> Messages:
        text = await self._user.reply() if self._user else None
        return [] if text is None else [{"role": "user", "content": text}]

    def _add_replies(self, replies: Messages) -> bool:
        """False if they would leave the model no token."""
        data = self._data
        tokenizer = self._toolbox.tokenizer
        shown = [dict(reply) for reply in replies]
        for reply in shown:
            # As in verl, the template is not told the tools' names, unless it needs them.
            if not tokenizer.replies_need_calls or not reply.get("name"):
                reply.pop("name", None)
        ids = tokenizer.after_turn(shown)
        if not self._ends_with_stop_token():  # a stop string ended the turn, or one of `stop_token_ids`
            terminator = self._toolbox.terminator_before(replies[0]["role"])
            if data.response_ids[-1:] != terminator[-1:]:
                ids = terminator + ids
        if len(ids) >= self._tokens_left():
            self.server_manager.finish_reason = "length"
            return False
        data.messages += replies
        data.prompt_ids += ids
        data.response_mask += [0] * len(ids)
        data.response_logprobs += [math.nan] * len(ids)
        data.user_turns += 1
        return True

    def _tokens_left(self) -> int:
        return self.server_manager.budget - len(self._data.response_mask)
