"""The routes of a judge that runs on our own engines: OpenAI's chat completions, and SGLang's `/generate`."""

import asyncio
import itertools
import queue
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from verl_like.agents.endpoint import protocol
from verl_like.agents.endpoint.protocol import ApiError, ChatRequest, Choice
from verl_like.config.section import Count, Whole
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.rollout.engine import Completion, Request, seeds_of
from verl_like.rollout.sampling import Sampling
from verl_like.sampling.judge_engines import Question

HIGHEST_TEMPERATURE = 2
MODEL = "judge"  # a request may name any other


class _Draws(BaseModel):
    """SGLang's sampling parameters. Those that both engines have under one name are in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    max_new_tokens: Count | None = None
    sampling_seed: Whole | None = None
    skip_special_tokens: bool = True


class _GenerateRequest(BaseModel):
    text: str | None = None
    input_ids: Annotated[list[Whole], Field(min_length=1)] | None = None
    sampling_params: _Draws = _Draws()
    return_logprob: bool = False
    rid: str | None = None
    model: str | None = None
    model_config = ConfigDict(extra="forbid")


class JudgeRoutes:
    """They run on the router's loop, and leave their `questions` for the engines."""

    def __init__(self, tokenizer: Tokenizer, max_length: int, reply_tokens: int, seed: int) -> None:
        self.questions: queue.SimpleQueue[Question] = queue.SimpleQueue()
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._reply_tokens = reply_tokens
        self._seed = seed
        self._numbers = itertools.count()

    async def answer(self, request: web.Request) -> web.StreamResponse:
        return await protocol.errors_as_json(request, self._route)

    async def _route(self, request: web.Request) -> web.StreamResponse:
        try:
            if request.path == "/v1/chat/completions":
                return await self._chat(ChatRequest.read(await request.read()))
            if request.path == "/generate":
                return await self._generate(_GenerateRequest.model_validate_json(await request.read()))
        except ValidationError as error:
            problem = error.errors()[0]
            raise ApiError(400, f"{'.'.join(map(str, problem['loc'])) or 'The request'}: {problem['msg']}.") from None
        except InputError as error:
            raise ApiError(400, str(error)) from None
        if request.path in ("/v1/models", "/health"):
            return web.json_response({"object": "list", "data": [{"id": MODEL, "object": "model"}]})
        raise ApiError(404, "The judge offers /v1/chat/completions, /generate, /v1/models and /health.")

    async def _chat(self, request: ChatRequest) -> web.Response:
        parameters = {
            name: value for name, value in (request.model_extra or {}).items() if name not in protocol.BOOKKEEPING
        }
        wants_text = (request.response_format or {}).get("type", "text") == "text"
        if request.tools or not wants_text or parameters.pop("logprobs", None) or parameters.pop("top_logprobs", None):
            raise ApiError(400, "This judge writes plain text: it takes no tools, response_format or logprobs.")
        parameters["stop"] = request.stop
        draws = _Draws(
            max_new_tokens=request.max_completion_tokens or request.max_tokens,
            sampling_seed=parameters.pop("seed", None),
            **parameters,
        )
        prompt = self._rendered(request)
        choices = []
        for completion in await self._draw(prompt, draws, request.n or 1):
            message = {"role": "assistant", "content": self._text(completion, draws)}
            choices.append(Choice(message, completion.finish_reason == "length", prompt, completion.token_ids.tolist()))
        return protocol.response(request.model_copy(update={"model": request.model or MODEL}), choices)

    async def _generate(self, request: _GenerateRequest) -> web.Response:
        prompt = request.input_ids
        if prompt is None and request.text:
            (prompt,) = self._tokenizer.encode([request.text], [False])
        if not prompt or max(prompt) >= self._tokenizer.vocabulary:
            raise ApiError(400, f"Give `text`, or `input_ids` below {self._tokenizer.vocabulary}.")
        (completion,) = await self._draw(prompt, request.sampling_params, 1, request.return_logprob)
        ids = completion.token_ids.tolist()
        facts: dict[str, Any] = {
            "finish_reason": {"type": completion.finish_reason},
            "prompt_tokens": len(prompt),
            "completion_tokens": len(ids),
        }
        if completion.log_probs is not None:
            facts["output_token_logprobs"] = list(zip(completion.log_probs.tolist(), ids, itertools.repeat(None)))
        text = self._text(completion, request.sampling_params)
        return web.json_response({"text": text, "output_ids": ids, "meta_info": facts})

    def _rendered(self, request: ChatRequest) -> list[int]:
        """A response that spells out the judge's control tokens cannot end its turn, and write the verdict itself."""
        chat = request.chat()
        messages = []
        for message in chat.messages:
            if not isinstance(message["content"], str):
                raise ApiError(400, "This judge reads only text.", param="messages")
            messages.append(message | {"content": self._tokenizer.as_text(message["content"])})
        return self._tokenizer.encode([self._tokenizer.render(messages, **chat.template_arguments)], [True])[0]

    async def _draw(
        self, prompt: Sequence[int], draws: _Draws, count: int, log_probs: bool = False
    ) -> list[Completion]:
        if len(prompt) >= self._max_length:
            message = (
                f"The prompt has {len(prompt)} tokens, and the judge holds {self._max_length} with its reply "
                "(reward.reward_model.rollout.prompt_length and response_length)."
            )
            raise ApiError(400, message, protocol.OUT_OF_BUDGET)
        sampling = self._sampling(draws)
        max_tokens = min(draws.max_new_tokens or self._reply_tokens, self._max_length)
        numbers = [next(self._numbers) for _ in range(count)]
        key = (self._seed, numbers[0]) if draws.sampling_seed is None else (draws.sampling_seed,)
        answers = []
        for number, seed in zip(numbers, seeds_of(key, count), strict=True):
            question = Question(Request(number, np.array(prompt, np.int32), max_tokens, sampling, seed, log_probs))
            self.questions.put(question)
            answers.append(asyncio.wrap_future(question.answer))
        return await asyncio.gather(*answers)

    def _sampling(self, draws: _Draws) -> Sampling:
        """No request may bring an engine down."""
        sampling = Sampling().with_parameters(draws.model_extra or {})
        vocabulary = self._tokenizer.vocabulary
        if sampling.temperature > HIGHEST_TEMPERATURE or any(token >= vocabulary for token in sampling.stop_token_ids):
            raise ApiError(400, f"The temperature ends at {HIGHEST_TEMPERATURE}, and token ids at {vocabulary - 1}.")
        return replace(sampling, top_k=min(sampling.top_k, vocabulary))

    def _text(self, completion: Completion, draws: _Draws) -> str:
        """Without the stop token or the stop string."""
        sampling = self._sampling(draws)
        ids = completion.token_ids.tolist()
        if ids and ids[-1] in sampling.stop_ids(self._tokenizer.stop_ids):
            ids.pop()
        text = self._tokenizer.decode(ids, special_tokens=not draws.skip_special_tokens)
        for stop in sampling.stop:
            text = text.partition(stop)[0]
        return text
