"""One episode's calls of the model, and the sequences that they form. No sampled id is ever tokenised again."""

import asyncio
import itertools
import math
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from verl_like.agents.endpoint.images import take_images
from verl_like.agents.endpoint.protocol import OUT_OF_BUDGET, ApiError, ChatRequest, Choice
from verl_like.agents.episode import Call
from verl_like.agents.loops import AgentLoopOutput, TokenOutput
from verl_like.agents.reply_images import ReplyImage, grown
from verl_like.agents.session import Session
from verl_like.config.agents import AgentConfig
from verl_like.data.chats import Chat
from verl_like.data.template import Message, Messages
from verl_like.errors import InputError
from verl_like.rollout.engine import seeds_of

MOST_TURNS = 100  # unless `max_assistant_turns` is set
OVERRULED = (
    "The agent asks for `{}`, which has no effect: the policy draws its own tokens, under the run's sampling settings."
)
HIDDEN_TOOLS = "The chat template ignores the agent's `tools`, so only its messages can describe them."


@dataclass(frozen=True)
class Context:
    """What the model sees in one call."""

    ids: list[int]
    images: list[ReplyImage]
    previous: "Exchange | None"  # the call whose ids these extend
    response_start: int  # the length of the prompt from which that line of calls began


@dataclass(eq=False)
class Exchange:
    context: Context
    output: TokenOutput
    chat: Chat  # with the model's answer as its last message
    reward: float | None = None  # of this turn, in an environment


class Recording:
    def __init__(self, session: Session, config: AgentConfig) -> None:
        self._session = session
        self._config = config
        self._toolbox = session.toolbox
        self._tokenizer = session.toolbox.tokenizer
        self._turns_left = session.toolbox.config.max_assistant_turns or MOST_TURNS
        self._draws: Counter[int] = Counter()  # by the checksum of the prompt
        self._call_numbers = itertools.count()
        self.exchanges: list[Exchange] = []  # in the order in which they ended
        self.ran_out = False  # of tokens or turns

    async def complete(self, request: ChatRequest) -> list[Choice]:
        chat = request.chat()
        context = self._context(chat)
        choices = request.n or 1
        parameters = self._sampling_parameters(request, context)
        self._take_turns(choices)
        for name in request.overruled(self._session.task.sampling):
            self._note(OVERRULED.format(name))
        return await asyncio.gather(*(self._choice(request, chat, context, parameters) for _ in range(choices)))

    def sequences(self) -> list[AgentLoopOutput]:
        """In the order in which they ended. Where several calls extend one, its tokens are trained only once."""
        chains: list[list[Exchange]] = []
        for exchange in self.exchanges:
            chain = next((chain for chain in chains if chain[-1] is exchange.context.previous), [])
            if chain:
                chains.remove(chain)
            chains.append([*chain, exchange])
        return [_sequence(chain) for chain in chains]

    def last_messages(self) -> Messages:
        """Those of the last sequence, from the model's first turn in it."""
        first = self.exchanges[-1]
        while first.context.previous:
            first = first.context.previous
        return self.exchanges[-1].chat.messages[len(first.chat.messages) - 1 :]

    def _note(self, note: str) -> None:
        if note not in self._session.notes:
            self._session.notes.append(note)

    def _context(self, chat: Chat) -> Context:
        extended = [exchange for exchange in reversed(self.exchanges) if _extends(chat, exchange.chat)]
        try:
            if extended:
                return self._continued(max(extended, key=lambda exchange: len(exchange.chat.messages)), chat)
            return self._fresh(chat)
        except InputError as error:
            raise ApiError(400, f"The messages cannot be shown: {error}", param="messages") from None

    def _continued(self, previous: Exchange, chat: Chat) -> Context:
        replies = _with_names(chat.messages[len(previous.chat.messages) :], previous.chat.messages[-1])
        replies, images = take_images(replies, self._tokenizer)
        turn_ids = previous.output.token_ids
        reply_ids = grown(self._toolbox.ids_after(turn_ids, replies, **chat.options), images, self._tokenizer.image_id)
        before = previous.context
        return Context(before.ids + turn_ids + reply_ids, before.images + images, previous, before.response_start)

    def _fresh(self, chat: Chat) -> Context:
        tokenizer = self._tokenizer
        messages, images = take_images(chat.messages, tokenizer)
        messages = [message | {"content": self._as_text(message["content"])} for message in messages]
        text = tokenizer.render(messages, **chat.template_arguments)
        if chat.tools and not tokenizer.shows_tools(chat.tools):
            self._note(HIDDEN_TOOLS)
        text = text.encode(errors="replace").decode()  # JSON may hold half of a surrogate pair
        ids = grown(tokenizer.encode([text], [True])[0], images, tokenizer.image_id)
        return Context(ids, images, None, len(ids))

    def _as_text(self, content: Any) -> Any:
        """No message can forge a turn: a rewritten history may quote a tool's reply under any role."""
        if isinstance(content, str):
            return self._tokenizer.template.turn_tokens.sub(lambda token: self._tokenizer.as_text(token[0]), content)
        return [part | {"text": self._as_text(part["text"])} if "text" in part else part for part in content]

    def _sampling_parameters(self, request: ChatRequest, context: Context) -> dict[str, Any]:
        """A request only says where a turn ends, which leaves each token's distribution as it is."""
        session = self._session
        sampling = session.task.sampling
        limit = min(session.max_length, context.response_start + session.task.max_tokens)
        if len(context.ids) >= limit:
            self.ran_out = True
            message = (
                f"This model's maximum context length is {limit} tokens, and the messages have {len(context.ids)} "
                "(data.max_prompt_length and data.max_response_length)."
            )
            raise ApiError(400, message, OUT_OF_BUDGET, "messages")
        asked = (request.max_completion_tokens, request.max_tokens, self._config.max_tokens_per_call)
        calling_ids = self._toolbox.parser.extra_stop_ids if request.tools else ()
        return {
            "max_tokens": min([limit - len(context.ids), *filter(None, asked)]),
            "stop": [*sampling.stop, *request.stop],
            "stop_token_ids": [*sampling.stop_token_ids, *calling_ids],
        }

    def _take_turns(self, count: int) -> None:
        if count > self._turns_left:
            self.ran_out = True
            message = "The episode has had all its turns (actor_rollout_ref.rollout.multi_turn.max_assistant_turns)."
            raise ApiError(400, message, OUT_OF_BUDGET)
        self._turns_left -= count

    async def _choice(self, request: ChatRequest, chat: Chat, context: Context, parameters: dict[str, Any]) -> Choice:
        output = await self._session.generate(
            prompt_ids=context.ids, sampling_params=parameters, seed=self._seed(context.ids), image_data=context.images
        )
        message = self._message(request, chat, context, output)
        self.exchanges.append(Exchange(context, output, replace(chat, messages=[*chat.messages, message])))
        return Choice(message, output.stop_reason == "length", context.ids, output.token_ids)

    def _seed(self, prompt_ids: list[int]) -> int:
        """It does not depend on the order in which an agent's concurrent calls arrive."""
        checksum = zlib.crc32(np.array(prompt_ids, np.int32).tobytes())
        self._draws[checksum] += 1
        return seeds_of((self._session.task.seed, checksum, self._draws[checksum]), 1)[0]

    def _message(self, request: ChatRequest, chat: Chat, context: Context, output: TokenOutput) -> Message:
        schemas = [] if request.tool_choice == "none" else chat.tools
        turn = self._toolbox.parser.parse(output.token_ids, context.ids, schemas)
        self._session.calls += [Call("", "mistake") for call in turn.calls if call.function is None]
        message = turn.message(1 if request.parallel_tool_calls is False else None)
        for stop in request.stop:
            message["content"] = message["content"].partition(stop)[0]
        message["content"] = self._tokenizer.template.turn_tokens.sub("", message["content"])
        for call in message.get("tool_calls", ()):
            # Some templates show the id, so it is not random. Mistral's insist on nine characters.
            call.setdefault("id", f"call{next(self._call_numbers):05}")
        return message


def _extends(chat: Chat, earlier: Chat) -> bool:
    """Whether `chat` is the earlier one with replies to its last turn."""
    known = len(earlier.messages)
    replies = chat.messages[known:]
    if not replies or any(reply["role"] not in ("user", "tool") for reply in replies):
        return False
    if chat.template_arguments != earlier.template_arguments:
        return False
    return all(map(_are_alike, chat.messages[:known], earlier.messages))


def _are_alike(message: Message, other: Message) -> bool:
    """Clients trim a turn of the model, add fields to it, drop its reasoning, and write its arguments anew."""
    if not all(each["role"] == "assistant" and isinstance(each["content"], str) for each in (message, other)):
        return message == other
    return message["content"].strip() == other["content"].strip() and _calls_of(message) == _calls_of(other)


def _calls_of(message: Message) -> list[tuple[str, Any]]:
    functions = [call.get("function", call) for call in message.get("tool_calls", ())]
    return [(function["name"], function["arguments"]) for function in functions]


def _with_names(replies: Messages, turn: Message) -> Messages:
    """Some templates name the tool in its reply, and OpenAI's clients give only the call's id."""
    names = {call["id"]: call["function"]["name"] for call in turn.get("tool_calls", ())}
    named = []
    for reply in replies:
        name = names.get(str(reply.get("tool_call_id")))
        named.append(reply | {"name": name} if name else reply)
    return named


def _sequence(chain: list[Exchange]) -> AgentLoopOutput:
    prompt_ids = chain[0].context.ids
    ids = (chain[-1].context.ids + chain[-1].output.token_ids)[len(prompt_ids) :]
    mask = np.zeros(len(ids), int)
    log_probs = np.full(len(ids), math.nan)
    rewards = np.zeros(len(ids))
    for exchange in chain:
        start = len(exchange.context.ids) - len(prompt_ids)
        end = start + len(exchange.output.token_ids)
        mask[start:end] = 1
        log_probs[start:end] = exchange.output.log_probs or math.nan
        rewards[end - 1] = exchange.reward or 0.0
    return AgentLoopOutput(
        prompt_ids=prompt_ids,
        response_ids=ids,
        response_mask=mask.tolist(),
        response_logprobs=log_probs.tolist(),
        multi_modal_data={"image": chain[-1].context.images},
        turn_rewards=rewards.tolist() if rewards.any() else None,
    )
