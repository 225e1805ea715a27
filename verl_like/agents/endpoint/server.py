"""An engine's HTTP server. Each episode has a key of its own, which is good until the episode ends."""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from verl_like.agents.endpoint import protocol
from verl_like.agents.endpoint.protocol import ApiError, ChatRequest, Choice
from verl_like.agents.endpoint.recording import Recording
from verl_like.errors import InputError

BACKLOG = 4096  # the episodes of a step all connect at once
MOST_REQUEST_BYTES = 2**26


class Visit:
    """One run of an episode's agent."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.key = secrets.token_urlsafe()
        self.ended: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._open_calls = 0
        self._waited = 0.0
        self._counted_until = time.monotonic()

    def seconds_waited(self) -> float:
        """For how long it has had a call open."""
        now = time.monotonic()
        if self._open_calls:
            self._waited += now - self._counted_until
        self._counted_until = now
        return self._waited

    async def complete(self, request: ChatRequest) -> list[Choice]:
        work: asyncio.Future[Any] = asyncio.create_task(self.recording.complete(request))
        self._count_calls(1)
        try:
            await asyncio.wait([work, self.ended], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise _no_episode()
            return work.result()
        finally:
            self._count_calls(-1)
            work.cancel()

    def _count_calls(self, change: int) -> None:
        self.seconds_waited()
        self._open_calls += change


@dataclass
class Invitation:
    """The process that takes an episode trades this `key` for a visit. If the process is lost, another does so."""

    key: str
    new_recording: Callable[[], Recording]
    visit: Visit | None = None


class Endpoint:
    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, 0), family=family)
        except OSError as error:
            raise InputError(f"actor_rollout_ref.rollout.agent.host={host} cannot be listened on: {error}.") from None
        self.host = socket.gethostname() if host in ("", "0.0.0.0", "::") else host  # as clients name it
        in_url = f"[{self.host}]" if ":" in self.host else self.host
        self.url = f"http://{in_url}:{self._socket.getsockname()[1]}/v1"
        self._invitations: dict[str, Invitation] = {}
        self._visits: dict[str, Visit] = {}
        self._serving: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def inviting(self, new_recording: Callable[[], Recording]) -> Iterator[Invitation]:
        """Around an episode, on the event loop that is to serve it."""
        self._serving = self._serving or asyncio.create_task(self._serve())
        invitation = Invitation(secrets.token_urlsafe(), new_recording)
        self._invitations[invitation.key] = invitation
        try:
            yield invitation
        finally:
            del self._invitations[invitation.key]
            self._end_visit(invitation)

    def close(self) -> None:
        """From any thread."""
        if self._serving:
            self._serving.get_loop().call_soon_threadsafe(self._serving.cancel)
        else:
            self._socket.close()

    async def _serve(self) -> None:
        application = web.Application(middlewares=[protocol.errors_as_json], client_max_size=MOST_REQUEST_BYTES)
        application.router.add_post("/v1/chat/completions", self._chat)
        application.router.add_get("/v1/models", self._models)
        # These two are for the process that runs the agent.
        application.router.add_post("/v1/visit", self._start_visit)
        application.router.add_get("/v1/visit", self._waiting_time)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
        await runner.setup()
        try:
            await web.SockSite(runner, self._socket, backlog=BACKLOG).start()
            await asyncio.Future()
        finally:
            await runner.cleanup()

    async def _chat(self, request: web.Request) -> web.Response:
        self._visit_of(request)  # before its body is read
        chat_request = ChatRequest.read(await request.read())
        choices = await self._visit_of(request).complete(chat_request)
        return protocol.response(chat_request, choices)

    async def _models(self, request: web.Request) -> web.Response:
        self._visit_of(request)
        return web.json_response(protocol.model_list())

    async def _start_visit(self, request: web.Request) -> web.Response:
        invitation = self._invitations.get(_key_of(request))
        if invitation is None:
            raise _no_episode()
        self._end_visit(invitation)
        visit = Visit(invitation.new_recording())
        invitation.visit = visit
        self._visits[visit.key] = visit
        return web.json_response({"key": visit.key})

    async def _waiting_time(self, request: web.Request) -> web.Response:
        return web.json_response({"seconds_waited": self._visit_of(request).seconds_waited()})

    def _visit_of(self, request: web.Request) -> Visit:
        visit = self._visits.get(_key_of(request))
        if visit is None:
            raise _no_episode()
        return visit

    def _end_visit(self, invitation: Invitation) -> None:
        if invitation.visit:
            del self._visits[invitation.visit.key]
            invitation.visit.ended.set_result(None)


def _key_of(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _no_episode() -> ApiError:
    return ApiError(401, "The key is that of no episode, or its episode has ended.", "invalid_api_key")
