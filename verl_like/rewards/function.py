"""Calling the user's reward functions, in whichever style each is written."""

import asyncio
import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Literal

from verl_like.config.reward import RewardConfig
from verl_like.errors import InputError
from verl_like.rewards.outcome import Attempt, Outcome
from verl_like.rewards.scorers import default_compute_score
from verl_like.user_code import load_object

KEY = "reward.custom_reward_function.path"
ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

# What a call gets: one attempt, several that run side by side, all of a step, or all of a step with their rows.
Style = Literal["single", "concurrent", "batch", "trl"]
WHOLE_STEP = ("batch", "trl")


class RewardFunction:
    """All the functions of the settings as one."""

    def __init__(self, config: RewardConfig) -> None:
        custom, loop = config.custom_reward_function, asyncio.new_event_loop()
        self._parts = [
            _Part(load_object(custom.path, name, KEY) if custom.path else default_compute_score, name, config, loop)
            for name in custom.name
        ]
        self._weights = custom.weights
        styles: tuple[Style, ...] = ("trl", "batch", "single", "concurrent")
        self.style = min((part.style for part in self._parts), key=styles.index)

    def __call__(self, attempts: list[Attempt]) -> list[Outcome]:
        results = [part(attempts) for part in self._parts]
        if len(results) == 1 and self._weights is None:
            return results[0]
        return [self._summed(outcomes) for outcomes in zip(*results, strict=True)]

    def _summed(self, outcomes: Sequence[Outcome]) -> Outcome:
        """As in TRL, a function that returns None does not apply to this response."""
        failed = [outcome for outcome in outcomes if outcome.failure and outcome != Outcome.of(None)]
        if failed or all(outcome.failure for outcome in outcomes):
            return (failed or outcomes)[0]
        total = 0.0
        extras: dict[str, Any] = {}
        for part, weight, outcome in zip(self._parts, self._weights or [1.0] * len(outcomes), outcomes, strict=True):
            if outcome.score is not None:
                total += weight * outcome.score
                named = {name: value for name, value in outcome.extras.items() if name != "score"}
                extras |= (named if "score" in outcome.extras else {}) | {part.name: outcome.score}
        return Outcome(total, extras)


class _Part:
    """`loop` is one for all calls, because clients that a function keeps are bound to it."""

    def __init__(
        self, function: Callable[..., Any], name: str, config: RewardConfig, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.name, self._function, self._loop = name, function, loop
        self._keywords, self._timeout = config.custom_reward_function.reward_kwargs, config.timeout
        self._by_position = config.reward_manager.name == "prime"
        self.style: Style = "concurrent" if inspect.iscoroutinefunction(function) else "single"
        offered = list(ARGUMENTS)
        try:
            self._signature = inspect.signature(function)
            if "completions" in self._signature.parameters:
                self.style = "trl"
                return  # its further arguments are columns, which only the rows can tell
            if config.reward_manager.name == "batch" or "solution_strs" in self._signature.parameters:
                self.style, offered = "batch", [argument + "s" for argument in ARGUMENTS]
            positional, named = self._arguments(dict.fromkeys(offered))
            self._signature.bind(*positional, **named)
        except TypeError as error:
            given = ", ".join([*offered, *self._keywords])
            raise InputError(f"{KEY}: {name} cannot be called with {given}: {error}.") from None

    def __call__(self, attempts: list[Attempt]) -> list[Outcome]:
        if self.style == "concurrent":
            return self._loop.run_until_complete(self._concurrently(attempts))
        if self.style in WHOLE_STEP:
            return self._together(attempts)
        return [self._alone(attempt) for attempt in attempts]

    def _arguments(self, offered: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Those of `offered` that the function accepts."""
        parameters = self._signature.parameters
        kinds = [parameter.kind for name, parameter in parameters.items() if name not in self._keywords]
        if self._by_position and self.style not in WHOLE_STEP:
            places = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
            count = None if inspect.Parameter.VAR_POSITIONAL in kinds else places
            return list(offered.values())[:count], self._keywords
        takes_all = inspect.Parameter.VAR_KEYWORD in kinds
        return [], {name: value for name, value in offered.items() if takes_all or name in parameters} | self._keywords

    def _call(self, offered: dict[str, Any]) -> Any:
        positional, named = self._arguments(offered)
        return self._function(*positional, **named)

    def _outcome(self, returned: Any) -> Outcome:
        return Outcome.of(returned[0] if self._by_position and isinstance(returned, tuple | list) else returned)

    def _awaited(self, returned: Any) -> Any:
        return self._loop.run_until_complete(returned) if inspect.isawaitable(returned) else returned

    def _alone(self, attempt: Attempt) -> Outcome:
        try:
            return self._outcome(self._awaited(self._call(_of(attempt))))
        except (Exception, SystemExit) as error:
            return _raised(error)

    async def _concurrently(self, attempts: list[Attempt]) -> list[Outcome]:
        async def score(attempt: Attempt) -> Outcome:
            limit = asyncio.timeout(self._timeout)
            try:
                async with limit:
                    return self._outcome(await self._call(_of(attempt)))
            except Exception as error:
                return timed_out("timeout", self._timeout) if limit.expired() else _raised(error)

        return await asyncio.gather(*map(score, attempts))

    def _together(self, attempts: list[Attempt]) -> list[Outcome]:
        rows = [attempt.row if self.style == "trl" else _of(attempt, "s") for attempt in attempts]
        lists = {name: [row.get(name) for row in rows] for name in dict.fromkeys(n for row in rows for n in row)}
        try:
            returned = self._awaited(self._call(lists))
        except (Exception, SystemExit) as error:
            return [_raised(error)] * len(attempts)
        count = len(returned) if hasattr(returned, "__len__") and not isinstance(returned, dict) else "no list of"
        if count != len(attempts):
            detail = f"it returned {count} scores for {len(attempts)} responses"
            return [Outcome(failure="fatal", detail=detail)] * len(attempts)
        return [Outcome.of(item) for item in returned]


def _of(attempt: Attempt, plural: str = "") -> dict[str, Any]:
    return {name + plural: getattr(attempt, name) for name in ARGUMENTS}


def time_limit(config: RewardConfig, style: Style) -> tuple[str, float]:
    """The key that limits one call, and its seconds."""
    if style in WHOLE_STEP:
        return "batch_timeout", config.batch_seconds
    return "timeout", config.timeout


def timed_out(key: str, seconds: float) -> Outcome:
    return Outcome(failure="timeout", detail=f"it took longer than reward.{key}={seconds:g} s")


def _raised(error: BaseException) -> Outcome:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    return Outcome(failure="error", detail="it raised:\n" + "".join(lines).rstrip())
