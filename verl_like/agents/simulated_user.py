"""One episode's conversation with an interaction."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from verl_like.agents.agent_data import AgentData
from verl_like.agents.limits import CallResult
from verl_like.agents.session import Session
from verl_like.agents.tools import resolved
from verl_like.errors import RunError


@dataclass(frozen=True)
class _Answer:
    ends: bool
    text: str
    score: float | None


class SimulatedUser:
    def __init__(self, session: Session, data: AgentData) -> None:
        self._session = session
        self._data = data
        self._name = session.toolbox.interaction_name(data.interaction_kwargs)
        self._interaction = session.toolbox.interactions[self._name]
        self._instance: str | None = None

    async def reply(self) -> str | None:
        """To the last message. None ends the episode, and so does an interaction that fails."""
        if self._instance is None:
            started = await self._call("start_interaction", self._start)
            if started.error is not None:
                return None
            self._instance = started.returned or self._data.request_id
        responded = await self._call("generate_response", self._respond)
        if responded.error is not None:
            return None
        answer: _Answer = responded.returned
        if answer.score is not None:
            self._data.turn_scores.append(answer.score)
        return None if answer.ends else answer.text

    async def close(self) -> None:
        if self._instance is not None:
            await self._call("finalize_interaction", self._finalize)

    async def _call(self, method: str, work: Callable[[], Any]) -> CallResult:
        limits = self._session.toolbox.limits[method, self._name]
        result = await limits.run(work)
        call = replace(result.call, of_interaction=True)
        if method == "generate_response" or call.result != "ok":
            self._session.calls.append(call)
        if method != "finalize_interaction" and call.result in ("error", "timeout"):
            self._session.broken_by = call
            if limits.never_works:  # the run would go on with only the episodes that never get this far
                raise RunError(f"Every call of {call.name}'s {method} has failed so far, the last with:\n{call.detail}")
        return result

    async def _start(self) -> Any:
        data = self._data
        return await resolved(self._interaction.start_interaction(data.request_id, **data.interaction_kwargs))

    async def _respond(self) -> _Answer:
        assert self._instance is not None
        messages = list(self._data.messages)
        keywords = self._data.interaction_kwargs
        returned = await resolved(self._interaction.generate_response(self._instance, messages, **keywords))
        if not isinstance(returned, tuple | list) or len(returned) < 3:
            raise TypeError(f"generate_response must return (ends, text, score, extras), not {returned!r:.100}")
        ends, text, score = returned[:3]
        return _Answer(bool(ends), str(text), None if score is None else float(score))

    async def _finalize(self) -> None:
        assert self._instance is not None
        await resolved(self._interaction.finalize_interaction(self._instance))
