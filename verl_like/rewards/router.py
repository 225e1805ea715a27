"""The driver's server through which reward functions reach the judge, wherever that runs.

It sees every request that fails, so it can report those whose failure a function has caught and hidden.
"""

import asyncio
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from aiohttp import web

from verl_like.config.reward import RewardConfig
from verl_like.errors import RunError, excerpt
from verl_like.rewards.background import in_background
from verl_like.rewards.outcome import Outage, Unusable
from verl_like.rewards.remote import RemoteServer
from verl_like.rewards.resources import JudgeAccess, TokenizerFiles

log = logging.getLogger(__name__)
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
LARGEST_REQUEST_BYTES = 2**26
BACKLOG = 4096


class Router:
    """It listens on the loopback only: the scoring processes run on the driver's node."""

    def __init__(self, handler: Handler, tokenizer: TokenizerFiles | None) -> None:
        self._handler = handler
        self.needs_key = True  # functions that were written for verl send none
        self._failures: list[str] = []  # since the last warning
        self._fatal: str | None = None
        listener = socket.create_server(("127.0.0.1", 0))
        self.access = JudgeAccess(f"127.0.0.1:{listener.getsockname()[1]}", secrets.token_hex(16), tokenizer)
        self._runner = in_background(self._start(listener)).result()

    @classmethod
    def to_server(cls, config: RewardConfig) -> "Router":
        """For `reward.judge.url`."""
        path = config.judge.tokenizer_path
        tokenizer = TokenizerFiles(path, "reward.judge.tokenizer_path") if path else None
        return cls(_Forwarder(config).answer, tokenizer)

    def check(self) -> None:
        if self._fatal:
            raise RunError(f"The judge cannot be used: {self._fatal}.")

    def warn_of_failures(self) -> None:
        failures = self._failures[:]
        del self._failures[: len(failures)]
        if failures:
            message = "%d request(s) to the judge failed. A function that catches this makes up a score. The first: %s"
            log.warning(message, len(failures), failures[0])

    def close(self) -> None:
        in_background(self._runner.cleanup()).result()

    async def _start(self, listener: socket.socket) -> web.AppRunner:
        application = web.Application(client_max_size=LARGEST_REQUEST_BYTES)
        application.router.add_route("*", "/{path:.*}", self._answer)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        return runner

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        given_key = request.headers.get("Authorization", "").encode(errors="replace")
        if self.needs_key and not secrets.compare_digest(given_key, f"Bearer {self.access.key}".encode()):
            return _error(HTTPStatus.UNAUTHORIZED, "Only the reward function's `judge` may use this address.")
        try:
            response = await self._handler(request)
        except asyncio.CancelledError:
            self._failures.append("the function stopped waiting for the answer")
            raise
        except Outage as outage:
            if isinstance(outage, Unusable):
                self._fatal = str(outage)
            self._failures.append(str(outage))
            return _error(HTTPStatus.BAD_GATEWAY, str(outage))
        if isinstance(response, web.Response) and response.status != HTTPStatus.OK:
            self._failures.append(excerpt(response.text or response.reason, 500))
        return response


class _Forwarder:
    """To somebody else's server. `/v1/...` lies below its address, and any other path beside `/v1`."""

    def __init__(self, config: RewardConfig) -> None:
        judge = config.judge
        assert judge.url is not None
        address, mark, query = judge.url.partition("?")
        self._base = address.rstrip("/").removesuffix("/chat/completions")
        self._query = mark + query
        self._model = judge.model
        self._server = RemoteServer(
            "reward.judge.url", judge.max_concurrent, judge.request_timeout, config.patience, judge.api_key
        )

    async def answer(self, request: web.Request) -> web.Response:
        try:
            body = dict(await request.json()) if request.method == "POST" else None
        except (ValueError, TypeError):
            return _error(HTTPStatus.BAD_REQUEST, "The request is not a JSON object.")
        if body and body.get("stream"):
            return _error(HTTPStatus.BAD_REQUEST, "A judge's reply cannot be streamed.")
        if request.path.startswith("/v1/"):
            url = self._base + request.path.removeprefix("/v1")
            if body and self._model:
                body["model"] = self._model
        else:
            url = self._base.removesuffix("/v1") + request.path
        check = _check_chat_reply if request.path.endswith("/chat/completions") else bool
        return web.json_response(await self._server.request(url + self._query, body, check))


def _check_chat_reply(reply: Any) -> None:
    if not isinstance(reply["choices"][0]["message"], dict):
        raise TypeError


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)
