"""Playing a gym-like environment, as an agent would."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from verl_like.errors import InputError
from verl_like.rewards.outcome import plain

Messages = list[dict[str, Any]]
Caller = Callable[..., Awaitable[Any]]  # calls a function of the user's, which may block


@dataclass(frozen=True)
class Step:
    observation: Any
    reward: float
    is_last: bool
    info: Mapping[str, Any]

    @classmethod
    def of(cls, returned: Any) -> "Step":
        match returned:
            case (observation, reward, done):
                return cls(observation, float(reward), bool(done), {})
            case (observation, reward, done, Mapping() as info):
                return cls(observation, float(reward), bool(done), info)
            case (observation, reward, terminated, truncated, Mapping() as info):
                return cls(observation, float(reward), bool(terminated or truncated), info)
        raise TypeError(f"step must return (observation, reward, done), or a longer tuple of gym's: {returned!r:.100}")


@dataclass(frozen=True)
class Played:
    turn_rewards: list[float]
    reward: dict[str, Any]  # the score, and the numbers in the last step's info


def check_environment(environment: Any, key: str) -> None:
    if not callable(environment):
        raise InputError(f"{key} must be a class, not {type(environment).__name__}.")
    try:
        inspect.signature(environment).bind()
    except TypeError as error:
        raise InputError(f"{key} is built without arguments, and gets its row in `reset`: {error}.") from None
    for method in ("reset", "step"):
        if inspect.isclass(environment) and not hasattr(environment, method):
            raise InputError(f"{key}: {environment.__name__} has no method `{method}`.")


async def play(make: Callable[[], Any], client: Any, row: dict[str, Any], call: Caller) -> Played:
    environment = await call(make)
    try:
        steps = await _steps(environment, client, row, call)
    except Exception:  # not after a timeout, when the environment's thread may be stuck
        await _close(environment, call)
        raise
    await _close(environment, call)
    rewards = [step.reward for step in steps]
    numbers = {name: value for name, value in plain(steps[-1].info).items() if isinstance(value, int | float)}
    return Played(rewards, numbers | {"score": sum(rewards)})


async def _steps(environment: Any, client: Any, row: dict[str, Any], call: Caller) -> list[Step]:
    import openai

    messages = _first_messages(row["raw_prompt"], await call(environment.reset, row))
    steps: list[Step] = []
    while True:
        try:
            answer = await client.chat.completions.create(model="policy", messages=messages)
        except openai.BadRequestError as error:
            if steps and error.code == "context_length_exceeded":
                return steps
            raise
        action = answer.choices[0].message.content
        step = Step.of(await call(environment.step, action))
        steps.append(step)
        if step.is_last:
            return steps
        if _is_a_chat(step.observation):
            messages = step.observation
        else:
            reply = {"role": "user", "content": _parts(step.observation)}
            messages = [*messages, {"role": "assistant", "content": action}, reply]


async def _close(environment: Any, call: Caller) -> None:
    if hasattr(environment, "close"):
        await call(environment.close)


def _first_messages(messages: Messages, returned: Any) -> Messages:
    has_info = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
    observation = returned[0] if has_info else returned
    if _is_a_chat(observation):
        return observation
    if observation is None:
        return messages
    *earlier, last = messages
    if last["role"] == "user":  # some templates refuse two such messages in a row
        return [*earlier, last | {"content": _parts(last["content"]) + _parts("\n\n") + _parts(observation)}]
    return [*messages, {"role": "user", "content": _parts(observation)}]


def _parts(observation: Any) -> list[dict[str, Any]]:
    return observation if _is_a_list_with("type", observation) else [{"type": "text", "text": str(observation)}]


def _is_a_chat(observation: Any) -> bool:
    return _is_a_list_with("role", observation)


def _is_a_list_with(key: str, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and key in item for item in value)
