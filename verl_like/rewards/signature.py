"""What a reward function's signature says: its style, and the arguments that it asks for."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Literal

from verl_like.config.reward import RewardConfig
from verl_like.errors import InputError
from verl_like.rewards.judge import Judge
from verl_like.rewards.outcome import TRAJECTORY, TimeLimit

KEY = "reward.custom_reward_function.path"

# The first two are called for each response, and the others for a batch, with lists.
Style = Literal["plain", "async", "batch", "trl"]
BATCHED = ("batch", "trl")

VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
VERL_BATCH_ARGUMENTS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids")
RESPONSE_ARGUMENTS = ("solution_str", "solution_strs", "extra_info", "extra_infos")
# These have one value for the whole call, and come from no row.
CALL_ARGUMENTS = ("trainer_state", "log_extra", "log_metric")
ROUTER_ADDRESS = "reward_router_address"


@dataclass(frozen=True)
class Needs:
    """What the driver must know of all the reward functions together."""

    style: Style
    optional: frozenset[str]  # arguments that come from the row, if it has them
    required: dict[str, str]  # arguments that must come from the row, each with the name of a function that asks
    takes_judge: bool = False
    takes_address: bool = False  # the router's, as functions that were written for verl do


def needs_of(signatures: Sequence["Signature"]) -> Needs:
    styles = {signature.style for signature in signatures}
    by_precedence: tuple[Style, ...] = ("trl", "batch", "async", "plain")
    optional: set[str] = set()
    required: dict[str, str] = {}
    for signature in signatures:
        optional.update(signature.optional)
        required.update(dict.fromkeys(signature.required, signature.name))
    takes_judge = any(signature.takes_judge for signature in signatures)
    takes_address = any(signature.takes_address for signature in signatures)
    return Needs(min(styles, key=by_precedence.index), frozenset(optional), required, takes_judge, takes_address)


def time_limit(config: RewardConfig, style: Style) -> TimeLimit:
    """Of one call."""
    if style in BATCHED:
        return TimeLimit("batch_timeout", config.batch_seconds)
    return TimeLimit("timeout", config.timeout)


class Signature:
    """Refuses a function that no row could make callable. It gets the same `keywords` in every call."""

    def __init__(self, function: Callable[..., Any], name: str, config: RewardConfig, keywords: dict[str, Any]) -> None:
        self.name = name
        self._keywords = keywords
        self.takes_judge = isinstance(keywords.get("judge"), Judge)
        self.takes_address = ROUTER_ADDRESS in keywords
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError) as error:
            raise InputError(f"{KEY}: {name} is no Python function: {error}.") from None
        self._parameters = [value for key, value in signature.parameters.items() if key not in self._keywords]
        self._names = {parameter.name for parameter in self._parameters}
        self.style = self._style(function, config)
        self.by_position = (
            config.reward_manager.name == "prime" and self.style not in BATCHED and not config.reward_manager.is_users
        )

        further = self._further_parameters()
        # In `score(solution, answer)`, the first is meant to be the response, even if there is a column of that name.
        if not self._sees_the_response():
            further = []
        self.required = [parameter.name for parameter in further if parameter.default is Parameter.empty]
        self.optional = [parameter.name for parameter in further if parameter.default is None]
        asked = [*self.required, *self._names.intersection(CALL_ARGUMENTS)]
        positional, named = self.arguments(dict.fromkeys(self.usual_arguments), dict.fromkeys(asked))
        try:
            signature.bind(*positional, **named)
        except TypeError as error:
            given = ", ".join([*self.usual_arguments, *asked, *self._keywords])
            raise InputError(f"{KEY}: {name} cannot be called with {given}: {error}.") from None

    @property
    def usual_arguments(self) -> tuple[str, ...]:
        if self.style == "trl":
            return TRL_ARGUMENTS
        return VERL_BATCH_ARGUMENTS if self.style == "batch" else VERL_ARGUMENTS

    def names(self, argument: str) -> bool:
        return argument in self._names

    def arguments(self, usual: dict[str, Any], asked: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the named arguments of a call: those of `usual` that it takes, and all of `asked`."""
        named = asked | self._keywords
        if self.by_position:
            values = list(usual.values())
            if not self._has(Parameter.VAR_POSITIONAL):
                values = values[: len(self._positional_parameters())]
            return values, named
        if not self._has(Parameter.VAR_KEYWORD):
            usual = {name: value for name, value in usual.items() if name in self._names}
        return [], usual | named

    def _style(self, function: Callable[..., Any], config: RewardConfig) -> Style:
        if TRAJECTORY in self._names:  # a manager class, whose form decides
            return "async" if is_async(function) else "batch"
        if "completions" in self._names:
            return "trl"
        if config.reward_manager.name == "batch" or "solution_strs" in self._names:
            return "batch"
        if self._names.intersection(TRL_ARGUMENTS) and "solution_str" not in self._names:
            return "trl"
        return "async" if is_async(function) else "plain"

    def _sees_the_response(self) -> bool:
        if self.by_position or self.style == "trl":
            return True
        return not self._names.isdisjoint(RESPONSE_ARGUMENTS)

    def _further_parameters(self) -> list[Parameter]:
        """Those that only a row can fill."""
        filled = list(CALL_ARGUMENTS)
        if self.by_position:
            filled += [parameter.name for parameter in self._positional_parameters()[: len(VERL_ARGUMENTS)]]
        else:
            filled += self.usual_arguments
        by_name = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        named = [parameter for parameter in self._parameters if parameter.kind in by_name]
        return [parameter for parameter in named if parameter.name not in filled]

    def _positional_parameters(self) -> list[Parameter]:
        by_position = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        return [parameter for parameter in self._parameters if parameter.kind in by_position]

    def _has(self, kind: Any) -> bool:
        return any(parameter.kind is kind for parameter in self._parameters)


def is_async(function: Callable[..., Any]) -> bool:
    """Also behind a decorator, and as the `__call__` of an object."""
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(inspect.iscoroutinefunction(candidate) for candidate in candidates)
