"""What runs in an agent's process. To that process, which is a scoring process, it is an asynchronous reward function.

It imports neither torch nor transformers.
"""

import asyncio
import inspect
import os
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

from verl_like.agents.endpoint.environment import check_environment, play
from verl_like.config.agents import AgentConfig
from verl_like.errors import InputError
from verl_like.rewards.event_loop import JobLoop
from verl_like.rewards.outcome import plain
from verl_like.rewards.signature import is_async
from verl_like.user_code import load_named

KEY = "actor_rollout_ref.rollout.agent"
LOOKS_PER_TIMEOUT = 20  # at how long an episode has waited for the model
THREAD_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class Assignment:
    program: str  # "agent" or "environment"
    row: dict[str, Any]
    url: str
    invitation: str


class Player:
    """It loads the user's code when it is unpickled, and so only in the agents' processes."""

    def __init__(self, config: AgentConfig) -> None:
        self._config = config

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._config = state["_config"]
        try:
            import openai.resources.chat  # noqa: F401  # now, and not on an episode's time
        except ImportError:
            raise InputError(f"{KEY}.function and .environment need the `agents` extra.") from None
        if self._config.function:
            self._agent = load_named(self._config.function, f"{KEY}.function")
            _check_agent(self._agent)
        if self._config.environment:
            self._environment = load_named(self._config.environment, f"{KEY}.environment")
            check_environment(self._environment, f"{KEY}.environment")

    async def __call__(self, extra_info: dict[str, Any]) -> dict[str, Any]:
        assignment: Assignment = extra_info["assignment"]
        async with _async_client(assignment.url, assignment.invitation) as client:
            client.api_key = (await client.post("/visit", cast_to=object))["key"]
            clock = asyncio.create_task(self._excuse_waiting(client))
            thread = EpisodeThread()
            try:
                return {"score": 0.0} | await self._run(assignment, client, thread)
            finally:
                clock.cancel()
                thread.close()

    async def _run(self, assignment: Assignment, client: Any, thread: "EpisodeThread") -> dict[str, Any]:
        """The agent gets a client of its own, which it may close."""
        if assignment.program == "environment":
            played = await play(self._environment, client, assignment.row, thread.call)
            return {"returned": played.reward, "turn_rewards": played.turn_rewards}
        if is_async(self._agent):
            async with _async_client(assignment.url, client.api_key) as own_client:
                return {"returned": plain(await self._agent(own_client, assignment.row))}
        with _blocking_client(assignment.url, client.api_key) as own_client:
            return {"returned": plain(await thread.call(self._agent, own_client, assignment.row))}

    async def _excuse_waiting(self, client: Any) -> None:
        """The engine may have a queue, or stand still during an update. That time does not count against the agent."""
        import openai

        loop = asyncio.get_running_loop()
        assert isinstance(loop, JobLoop)
        excused = 0.0
        while True:
            await asyncio.sleep(self._config.timeout / LOOKS_PER_TIMEOUT)
            try:
                waited = (await client.get("/visit", cast_to=object))["seconds_waited"]
            except openai.APIError:  # such as after the episode was cancelled
                continue
            loop.excuse(waited - excused)
            excused = waited


class EpisodeThread:
    """Where an episode's plain functions run, so that they may block."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._is_in_a_call = False

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Of a plain function or a coroutine function."""
        if is_async(function):
            return await function(*arguments)
        self._is_in_a_call = True
        return await asyncio.wrap_future(self._executor.submit(self._call, function, arguments))

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        if self._is_in_a_call:
            loop = asyncio.get_running_loop()
            # Through `call_soon`, so that the loss of the process is laid to this episode and to no other.
            loop.call_later(THREAD_GRACE_SECONDS, loop.call_soon, self._exit_if_stuck)

    def _call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        try:
            return function(*arguments)
        except StopIteration as error:  # asyncio cannot pass it on
            raise RuntimeError("StopIteration was raised") from error
        finally:
            self._is_in_a_call = False

    def _exit_if_stuck(self) -> None:
        """A thread cannot be killed, but its process can. The other episodes in it start again."""
        if self._is_in_a_call:
            os._exit(1)


def _check_agent(agent: Any) -> None:
    try:
        inspect.signature(agent).bind("client", "row")
    except (TypeError, ValueError) as error:
        raise InputError(f"{KEY}.function must be a function of a client and a row: {error}.") from None


def _async_client(url: str, key: str) -> Any:
    import openai

    http = openai.DefaultAsyncHttpxClient(verify=_certificates(), trust_env=False)
    return openai.AsyncOpenAI(base_url=url, api_key=key, timeout=None, max_retries=0, http_client=http)


def _blocking_client(url: str, key: str) -> Any:
    import openai

    http = openai.DefaultHttpxClient(verify=_certificates(), trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, timeout=None, max_retries=0, http_client=http)


@cache
def _certificates() -> ssl.SSLContext:
    """Each client would read them anew, which takes longer than a short episode."""
    return ssl.create_default_context()
