"""The built-in loops. Sampled ids are kept as they are, and replies are appended with a mask of 0."""

import asyncio
import itertools
import math
from functools import partial
from typing import Any

from verl_like.agents.agent_data import AgentData
from verl_like.agents.episode import Call
from verl_like.agents.formats.base import FunctionCall, WrittenCall
from verl_like.agents.loops import AgentLoopBase, AgentLoopOutput, TokenOutput
from verl_like.agents.reply_images import ReplyImage, grown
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
        session.messages = [_without_images(message) for message in data.messages[len(row["raw_prompt"]) :]]
        return AgentLoopOutput(
            prompt_ids=prompt_ids,
            response_ids=data.prompt_ids[len(prompt_ids) :],
            response_mask=data.response_mask,
            response_logprobs=data.response_logprobs,
            multi_modal_data={"image": self._images()},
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
        images: list[ReplyImage] = []
        if calls:
            most = 0 if is_last and not self._config.run_last_calls else self._config.max_parallel_calls
            self.server_manager.calls += [Call("", "dropped")] * len(calls[most:])
            replies = await asyncio.gather(*(self._call(call.function) for call in calls[:most]))
            data.tool_rewards += [reply.reward for reply in replies if reply.reward is not None]
            messages = list(map(self._tool_message, calls, replies))
            images = [image for reply in replies for image in reply.images]
        else:
            messages = await self._user_replies()  # also to the last turn, which may earn a score
        if is_last or not messages:
            return False
        return self._add_replies(messages, images)

    async def _generate(self, sampling_params: dict[str, Any]) -> TokenOutput:
        data = self._data
        limited = sampling_params | {"max_tokens": self._tokens_left()}
        turn = await self.server_manager.generate(
            prompt_ids=data.prompt_ids, sampling_params=limited, image_data=self._images()
        )
        data.prompt_ids += turn.token_ids
        data.response_ids = turn.token_ids
        data.response_mask += [1] * len(turn.token_ids)
        data.response_logprobs += turn.log_probs or [math.nan] * len(turn.token_ids)
        data.assistant_turns += 1
        return turn

    def _images(self) -> list[Any]:
        return [*self._data.encoded_images, *self._data.reply_images]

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

    def _tool_message(self, call: WrittenCall, reply: ToolReply) -> dict[str, Any]:
        text = self._shortened(reply.text)
        message: dict[str, Any] = {"role": "tool", "name": reply.tool, "content": text}
        if reply.images:
            images = [{"type": "image", "image": image.encoded.open()} for image in reply.images]
            message["content"] = [*images, {"type": "text", "text": text}]
        if call.function and call.function.id:
            message["tool_call_id"] = call.function.id
        return message

    async def _call(self, call: FunctionCall | None) -> ToolReply:
        if call is None:
            self.server_manager.calls.append(Call("", "mistake"))
            return ToolReply("", f"Error: a call must be {self._toolbox.parser.format.form}", reward=None)
        if call.name not in self._tools:
            self.server_manager.calls.append(Call("", "mistake"))
            return ToolReply("", f"Error: there is no tool {call.name!r}; there are {', '.join(self._tools)}", 0.0)
        work = partial(call_tool, self._tools[call.name], call.arguments, self._data, self._toolbox.tokenizer)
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

    def _add_replies(self, replies: Messages, images: list[ReplyImage]) -> bool:
        """False if they would leave the model no token, or if their images would have no place of their own."""
        data = self._data
        tokenizer = self._toolbox.tokenizer
        if images and self._has_sampled(tokenizer.image_id):  # the model would take that token for a part of the image
            return False
        ids = grown(self._toolbox.ids_after(data.response_ids, replies), images, tokenizer.image_id)
        if len(ids) >= self._tokens_left():
            self.server_manager.finish_reason = "length"
            return False
        data.messages += replies
        data.reply_images += images
        data.prompt_ids += ids
        data.response_mask += [0] * len(ids)
        data.response_logprobs += [math.nan] * len(ids)
        data.user_turns += 1
        return True

    def _has_sampled(self, token: int) -> bool:
        mask = self._data.response_mask
        return token in itertools.compress(self._data.prompt_ids[-len(mask) :], mask)

    def _tokens_left(self) -> int:
        return self.server_manager.budget - len(self._data.response_mask)


def _without_images(message: dict[str, Any]) -> dict[str, Any]:
    """Rewards and dumps get the text of a reply."""
    content = message["content"]
    return message if isinstance(content, str) else message | {"content": content[-1]["text"]}
