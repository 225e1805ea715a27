"""The agent loop that hands an episode to a user's agent or environment, and takes back what was recorded."""

import asyncio
import contextlib
import os
import pickle
import time
import uuid
from functools import partial
from typing import Any

from verl_like.agents.endpoint.player import KEY, LOOKS_PER_TIMEOUT, Assignment, Player
from verl_like.agents.endpoint.recording import Recording
from verl_like.agents.endpoint.server import Endpoint
from verl_like.agents.episode import Call
from verl_like.agents.loops import AgentLoopBase, AgentLoopOutput
from verl_like.agents.session import Session
from verl_like.config import Config
from verl_like.config.agents import AgentConfig
from verl_like.config.checks import declared_environment
from verl_like.config.reward import RewardConfig, RewardFunctionConfig
from verl_like.errors import InputError, RunError
from verl_like.rewards import signature
from verl_like.rewards.outcome import Attempt, Outcome
from verl_like.rewards.pool import RewardPool
from verl_like.user_code import GIVEN_PREFIX, GivenCode

OWN_REWARD = "The {} gives rewards of its own. Such episodes are not scored by the settings under `reward`."


class ProgramLoop(AgentLoopBase):
    def __init__(self, *arguments: Any, programs: "Programs") -> None:
        super().__init__(*arguments)
        self._programs = programs

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[AgentLoopOutput]:
        if isinstance(row["raw_prompt"], str):  # the endpoint takes only chats
            row["raw_prompt"] = [{"role": "user", "content": row["raw_prompt"]}]
        return await self._programs.run(self.server_manager, row)


class Programs:
    """One engine's endpoint, and the processes that run the agents."""

    def __init__(self, config: Config) -> None:
        self._config = config.rollout.agent
        self._environment = declared_environment(config)
        self._has_other_reward = bool(config.reward.custom_reward_function.path) or config.reward.reward_model.enable
        self._started = contextlib.ExitStack()
        self.running = 0  # episodes

    def start(self) -> None:
        """It waits until a process has loaded the user's code."""
        self._endpoint = Endpoint(self._config.host)
        self._started.callback(self._endpoint.close)
        environment = self._environment | _no_proxy(self._endpoint.host, self._environment)
        try:
            self._processes = RewardPool(_as_a_reward(self._config), environment)
        except InputError as error:
            raise InputError(str(error).replace(signature.KEY, KEY)) from None
        self._started.callback(self._processes.close)

    def close(self) -> None:
        self._started.close()

    async def run(self, session: Session, row: dict[str, Any]) -> list[AgentLoopOutput]:
        new_recording = partial(Recording, session, self._config)
        start = time.monotonic()
        self.running += 1
        try:
            with self._endpoint.inviting(new_recording) as invitation:
                assignment = Assignment(session.task.agent, row, self._endpoint.url, invitation.key)
                attempt = Attempt("", "", "", None, {"assignment": assignment})
                outcome = await asyncio.wrap_future(self._processes.submit(attempt))
        finally:
            self.running -= 1
        if outcome.failure == "fatal":
            raise RunError(f"The processes of {KEY} have failed: {outcome.detail.replace(signature.KEY, KEY)}")
        recording = invitation.visit.recording if invitation.visit else new_recording()
        self._settle(session, recording, outcome, time.monotonic() - start)
        return _outputs(session, recording)

    def _settle(self, session: Session, recording: Recording, outcome: Outcome, seconds: float) -> None:
        """Give the session the episode's reward, or the reason why it has none."""
        call = partial(Call, session.task.agent, seconds=seconds, of_interaction=True)
        problem = self._problem(outcome, recording)
        if not problem:
            session.reward = outcome.extras["returned"]
            session.calls.append(call("ok"))
            if session.reward is not None and self._has_other_reward:
                session.notes.append(OWN_REWARD.format(session.task.agent))
            for exchange, reward in zip(recording.exchanges, outcome.extras.get("turn_rewards", ()), strict=False):
                exchange.reward = reward
        elif outcome.failure in ("error", "timeout") and recording.ran_out and recording.exchanges:
            # Leaving such episodes out would never teach the model to end in time.
            session.reward = self._config.out_of_budget_score
            session.calls.append(call("mistake"))
        else:
            session.broken_by = call("timeout" if outcome.failure == "timeout" else "error", detail=problem)
            session.calls.append(session.broken_by)

    def _problem(self, outcome: Outcome, recording: Recording) -> str:
        if outcome.failure == "timeout":
            return f"it took longer than {KEY}.timeout={self._config.timeout:g} s"
        if outcome.failure:
            return outcome.detail
        if not recording.exchanges:
            return "it ended without any call of the model through its client"
        returned = outcome.extras["returned"]
        return "" if returned is None else Outcome.of(returned).detail


def _outputs(session: Session, recording: Recording) -> list[AgentLoopOutput]:
    if not recording.exchanges:
        return [AgentLoopOutput(prompt_ids=session.task.prompt_ids.tolist(), response_ids=[], response_mask=[])]
    if recording.ran_out:
        session.finish_reason = "length"
    session.messages = recording.last_messages()
    outputs = recording.sequences()
    outputs[-1].num_turns = 2 * len(recording.exchanges)  # each answers a prompt, or a round of replies
    return outputs


def _as_a_reward(config: AgentConfig) -> RewardConfig:
    """Scoring processes already run users' coroutines under a time limit, and are replaced if they hang or die."""
    code = GivenCode(GIVEN_PREFIX + "player")
    code.pickled = pickle.dumps({"player": Player(config)})
    code.call_id = uuid.uuid4().hex
    function = RewardFunctionConfig(name=("player",)).model_copy(update={"path": code})
    timeout = config.timeout + config.timeout / LOOKS_PER_TIMEOUT  # the latest wait is not yet excused
    return RewardConfig(custom_reward_function=function, num_workers=config.processes, timeout=timeout)


def _no_proxy(host: str, environment: dict[str, str]) -> dict[str, str]:
    """A client that the agent builds itself must not take the episode's key to a proxy."""
    inherited = os.environ | environment
    hosts = ",".join(filter(None, [inherited.get("no_proxy") or inherited.get("NO_PROXY"), host]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
