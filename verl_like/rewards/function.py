"""Calling the user's reward function, in whichever style it is written."""

import asyncio
import inspect
import traceback
from collections.abc import Callable
from typing import Any, Literal

from verl_like.config.schema import RewardConfig
from verl_like.errors import InputError
from verl_like.rewards.outcome import Attempt, Outcome
from verl_like.rewards.scorers import default_compute_score
from verl_like.user_code import load_object

KEY = "reward.custom_reward_function.path"
ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
Style = Literal["single", "concurrent", "batch"]


class RewardFunction:
    """`style` tells how many attempts a call should get: one, several, or all of a step."""

    def __init__(self, config: RewardConfig) -> None:
        custom = config.custom_reward_function
        self._function = load_object(custom.path, custom.name, KEY) if custom.path else default_compute_score
        self._keywords, self._timeout = custom.reward_kwargs, config.timeout
        self._loop = asyncio.new_event_loop()  # one for all calls: clients that the function keeps are bound to it
        self.style: Style = "concurrent" if inspect.iscoroutinefunction(self._function) else "single"
        if config.reward_manager.name == "batch":
            self.style = "batch"
        offered = [name + "s" * (self.style == "batch") for name in ARGUMENTS]
        self._taken = _taken_arguments(self._function, offered, self._keywords, f"{KEY}: {custom.name}")

    def __call__(self, attempts: list[Attempt]) -> list[Outcome]:
        if self.style == "concurrent":
            return self._loop.run_until_complete(self._concurrently(attempts))
        if self.style == "batch":
            return self._together(attempts)
        return [self._alone(attempt) for attempt in attempts]

    def _call(self, attempt: Attempt) -> Any:
        return self._function(**{name: getattr(attempt, name) for name in self._taken}, **self._keywords)

    def _awaited(self, returned: Any) -> Any:
        return self._loop.run_until_complete(returned) if inspect.isawaitable(returned) else returned

    def _alone(self, attempt: Attempt) -> Outcome:
        try:
            return Outcome.of(self._awaited(self._call(attempt)))
        except (Exception, SystemExit) as error:
            return _raised(error)

    async def _concurrently(self, attempts: list[Attempt]) -> list[Outcome]:
        async def score(attempt: Attempt) -> Outcome:
            limit = asyncio.timeout(self._timeout)
            try:
                async with limit:
                    return Outcome.of(await self._call(attempt))
            except Exception as error:
                return timed_out(self._timeout) if limit.expired() else _raised(error)

        return await asyncio.gather(*map(score, attempts))

    def _together(self, attempts: list[Attempt]) -> list[Outcome]:
        lists = {name: [getattr(attempt, name[:-1]) for attempt in attempts] for name in self._taken}
        try:
            returned = self._awaited(self._function(**lists, **self._keywords))
        except (Exception, SystemExit) as error:
            return [_raised(error)] * len(attempts)
        count = len(returned) if hasattr(returned, "__len__") and not isinstance(returned, dict) else "no list of"
        if count != len(attempts):
            detail = f"it returned {count} scores for {len(attempts)} responses"
            return [Outcome(failure="fatal", detail=detail)] * len(attempts)
        return [Outcome.of(item) for item in returned]


def timed_out(seconds: float) -> Outcome:
    return Outcome(failure="timeout", detail=f"it took longer than reward.timeout={seconds:g} s")


def _raised(error: BaseException) -> Outcome:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    return Outcome(failure="error", detail="it raised:\n" + "".join(lines).rstrip())


def _taken_arguments(
    function: Callable[..., Any], offered: list[str], keywords: dict[str, Any], name: str
) -> list[str]:
    """Those of `offered` that the function accepts. A call that could never work is refused now."""
    try:
        signature = inspect.signature(function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        taken = [argument for argument in offered if takes_all or argument in signature.parameters]
        signature.bind(**dict.fromkeys(taken), **keywords)
    except TypeError as error:
        raise InputError(f"{name} cannot be called with {', '.join([*offered, *keywords])}: {error}.") from None
    return taken
