"""OpenAI's chat completions: requests, answers and errors."""

import json
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from verl_like.config.rollout import StopStrings
from verl_like.config.section import Count
from verl_like.data.chats import Chat, read_chat
from verl_like.data.files import Record
from verl_like.data.template import Message
from verl_like.errors import InputError, excerpt, summary
from verl_like.rollout.sampling import Sampling

MODEL = "policy"  # a request may name any other
OUT_OF_BUDGET = "context_length_exceeded"
MOST_CHOICES = 128
BOOKKEEPING = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class ChatRequest(BaseModel):
    """The parameters that are read. Any others are in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    model: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stop: StopStrings = ()
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    # These two are vLLM's.
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_ids: bool | None = None

    @classmethod
    def read(cls, body: bytes) -> "ChatRequest":
        try:
            request = cls.model_validate(json.loads(body))
        except ValidationError as error:
            problem = error.errors()[0]
            param = str(problem["loc"][0]) if problem["loc"] else None
            raise ApiError(400, f"{param or 'The request'}: {problem['msg']}.", param=param) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The request is not JSON: {error}.") from None
        request._refuse_what_the_model_would_not_see()
        return request

    def chat(self) -> Chat:
        columns = {"messages": self.messages, "tools": self.tools, "chat_template_kwargs": self.chat_template_kwargs}
        try:
            return read_chat(Record("The request", "its body", columns), "messages")
        except InputError as error:
            raise ApiError(400, str(error), param="messages") from None

    def overruled(self, sampling: Sampling) -> list[str]:
        """The parameters that ask for something other than plain draws under the run's `sampling`."""
        names = []
        for name, value in (self.model_extra or {}).items():
            if value is None or name in BOOKKEEPING:
                continue
            asks_for_more = value != getattr(sampling, name) if hasattr(sampling, name) else bool(value)
            if asks_for_more:
                names.append(excerpt(name, 40))
        if self.tool_choice not in (None, "auto", "none"):
            names.append("tool_choice")
        if self._format != "text":
            names.append("response_format")
        return names

    @property
    def _format(self) -> Any:
        return (self.response_format or {}).get("type", "text")

    def _refuse_what_the_model_would_not_see(self) -> None:
        if self._format == "json_schema":
            message = "A schema cannot be enforced, because the policy must draw its own tokens. Put it in the prompt."
            raise ApiError(400, message, "unsupported_parameter", "response_format")
        if (self.model_extra or {}).get("functions"):
            raise ApiError(400, "Give the functions as `tools`.", "unsupported_parameter", "functions")
        for tool in self.tools or ():
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ApiError(400, "Each tool must have a `function` with a `name`.", param="tools")


@dataclass(frozen=True)
class Choice:
    message: Message  # the arguments of its calls are objects
    was_cut_off: bool
    prompt_ids: list[int]
    token_ids: list[int]

    @property
    def finish_reason(self) -> str:
        if self.was_cut_off:
            return "length"
        return "tool_calls" if "tool_calls" in self.message else "stop"


@web.middleware
async def errors_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        failure = error
    except web.HTTPNotFound:
        failure = ApiError(404, "This endpoint offers /v1/chat/completions and /v1/models.", "unknown_url")
    except web.HTTPException as error:
        failure = ApiError(error.status, error.text or error.reason)
    except Exception as error:
        failure = ApiError(500, summary(error))
    return web.json_response(failure.body, status=failure.status)


def response(request: ChatRequest, choices: Sequence[Choice]) -> web.Response:
    if not request.stream:
        return web.json_response(_completion(request, choices))
    events = [*map(json.dumps, _chunks(request, choices)), "[DONE]"]
    return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


def model_list() -> dict[str, Any]:
    return {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "verl_like"}]}


def _completion(request: ChatRequest, choices: Sequence[Choice]) -> dict[str, Any]:
    entries = [_entry(request, index, choice) | {"message": _message(choice)} for index, choice in enumerate(choices)]
    body = _header(request, "chat.completion") | {"choices": entries, "usage": _usage(choices)}
    if request.return_token_ids:
        body["prompt_token_ids"] = choices[0].prompt_ids
    return body


def _chunks(request: ChatRequest, choices: Sequence[Choice]) -> Iterator[dict[str, Any]]:
    header = _header(request, "chat.completion.chunk")
    for index, choice in enumerate(choices):
        delta = _message(choice)
        for number, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = number
        yield header | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        yield header | {"choices": [_entry(request, index, choice) | {"delta": {}}]}
    if (request.stream_options or {}).get("include_usage"):
        yield header | {"choices": [], "usage": _usage(choices)}


def _header(request: ChatRequest, kind: str) -> dict[str, Any]:
    identifier = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": request.model or MODEL}


def _entry(request: ChatRequest, index: int, choice: Choice) -> dict[str, Any]:
    entry: dict[str, Any] = {"index": index, "finish_reason": choice.finish_reason, "logprobs": None}
    if request.return_token_ids:
        entry["token_ids"] = choice.token_ids
    return entry


def _message(choice: Choice) -> Message:
    message = dict(choice.message)
    if "tool_calls" in message:
        message["content"] = message["content"].strip() or None
        message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
    return message


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _usage(choices: Sequence[Choice]) -> dict[str, int]:
    prompt = len(choices[0].prompt_ids)
    drawn = sum(len(choice.token_ids) for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": drawn, "total_tokens": prompt + drawn}
