"""Calling the user's reward functions, in whichever style each is written."""

import asyncio
import inspect
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from verl_like.config.reward import RewardConfig
from verl_like.rewards.event_loop import JobLoop
from verl_like.rewards.judge import Judge
from verl_like.rewards.managers import manager_function
from verl_like.rewards.missing_keys import failed_lookup
from verl_like.rewards.outcome import Attempt, Outcome, TrainerState, plain
from verl_like.rewards.resources import Resources
from verl_like.rewards.scorers import code, default_compute_score, score_without_blocking
from verl_like.rewards.signature import BATCHED, KEY, ROUTER_ADDRESS, VERL_ARGUMENTS, Signature, needs_of, time_limit
from verl_like.user_code import load_object

NOT_APPLICABLE = Outcome.of(None)


class RewardFunction:
    """All the functions of the settings as one. They share one loop, because the clients they keep are bound to it."""

    def __init__(self, config: RewardConfig, loop: JobLoop | None = None, resources: Resources | None = None) -> None:
        resources = resources or Resources()
        self._loop = loop or JobLoop()
        self._weights = config.custom_reward_function.weights
        code.use_settings(config)
        self._parts = []
        for name in config.custom_reward_function.name:
            function = _loaded(config, name)
            if config.reward_manager.is_users:
                asyncio.set_event_loop(self._loop)
                function = manager_function(config, resources, function)
                keywords = {}
            else:
                keywords = _judge_arguments(function, config, resources) | config.custom_reward_function.reward_kwargs
            self._parts.append(_Part(function, Signature(function, name, config, keywords), config, self._loop))
        self.needs = needs_of([part.signature for part in self._parts])
        if config.reward_manager.is_users and resources.judge:  # only the new form is given the address
            self.needs = replace(self.needs, takes_address=self.needs.style == "async")
        self.style = self.needs.style

    def __call__(self, attempts: list[Attempt], state: TrainerState | None = None) -> list[Outcome]:
        return self._loop.run_until_complete(self.start(0, attempts, state or TrainerState()))

    def start(self, job: int, attempts: list[Attempt], state: TrainerState) -> asyncio.Task[list[Outcome]]:
        """Plain functions run at once, and outside the loop, so that they may run a loop of their own."""

        def start_calls() -> asyncio.Task[list[Outcome]]:
            calls_by_part = [part.start(attempts, state) for part in self._parts]
            return self._loop.create_task(self._finish(calls_by_part))

        return self._loop.start_job(job, start_calls)

    async def _finish(self, calls_by_part: list[list[asyncio.Future[list[Outcome]]]]) -> list[Outcome]:
        outcomes_by_part = []
        for calls in calls_by_part:
            outcomes_by_call = [await call for call in calls]
            outcomes_by_part.append(list(itertools.chain.from_iterable(outcomes_by_call)))
        if len(self._parts) == 1 and self._weights is None:
            return outcomes_by_part[0]
        return [self._summed(outcomes) for outcomes in zip(*outcomes_by_part, strict=True)]

    def _summed(self, outcomes: Sequence[Outcome]) -> Outcome:
        """As in TRL, a function that returns None does not apply to this response."""
        for outcome in outcomes:
            if outcome.failure and outcome.detail != NOT_APPLICABLE.detail:
                return outcome
        if all(outcome.failure for outcome in outcomes):
            return NOT_APPLICABLE
        weights = self._weights or [1.0] * len(outcomes)
        total = 0.0
        extras: dict[str, Any] = {}
        for part, weight, outcome in zip(self._parts, weights, outcomes, strict=True):
            # A bare number stands as its own `acc`, which says nothing about the sum.
            own_score = "score" if "score" in outcome.extras else "acc"
            extras |= {name: value for name, value in outcome.extras.items() if name != own_score}
            if outcome.score is not None:
                total += weight * outcome.score
                extras[part.signature.name] = outcome.score
        return Outcome(total, extras)


class _Call:
    """One call of one function. What it hands to `log_extra` and `log_metric` becomes extras of its responses."""

    def __init__(self, responses: int) -> None:
        self.responses = responses
        self.positional: list[Any] = []
        self.named: dict[str, Any] = {}
        self._columns: dict[str, list[Any]] = {}
        self._metrics: dict[str, list[float]] = {}

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self._columns.setdefault(str(column), []).extend(plain(list(values)))

    def log_metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(str(name), []).append(float(value))

    def logged(self, index: int) -> dict[str, Any]:
        extras: dict[str, Any] = {name: fmean(values) for name, values in self._metrics.items()}
        for column, values in self._columns.items():
            if len(values) != self.responses:
                raise ValueError(f"log_extra got {len(values)} values of {column!r} for {self.responses} responses")
            extras[column] = values[index]
        return extras

    def raised(self, error: BaseException) -> list[Outcome]:
        lookup = failed_lookup(error, [*self.positional, *self.named.values()])
        return self.for_all(Outcome.raised(error, lookup))

    def for_all(self, outcome: Outcome) -> list[Outcome]:
        return [outcome] * self.responses


class _Part:
    """One of the functions."""

    def __init__(self, function: Callable[..., Any], signature: Signature, config: RewardConfig, loop: JobLoop) -> None:
        self.signature = signature
        self._function = function
        self._loop = loop
        self._batched = self.signature.style in BATCHED
        self._limit = time_limit(config, self.signature.style)
        self._score_prompt = config.score_prompt and self.signature.style != "trl"

    def start(self, attempts: list[Attempt], state: TrainerState) -> list[asyncio.Future[list[Outcome]]]:
        """The calls that score these attempts."""
        if self._batched:
            return [self._start_call(attempts, state)]
        return [self._start_call([attempt], state) for attempt in attempts]

    def _start_call(self, attempts: list[Attempt], state: TrainerState) -> asyncio.Future[list[Outcome]]:
        call = _Call(len(attempts))
        needed = [*self.signature.required, "prompt_str"] if self._score_prompt else self.signature.required
        for name in needed:
            if name not in attempts[0].row:
                detail = f"{self.signature.name} needs {name!r}, which {attempts[0].origin} does not give"
                return self._done(call.for_all(Outcome(failure="fatal", detail=detail)))
        if self._score_prompt:
            attempts = [_with_prompt(attempt) for attempt in attempts]
        self._fill_arguments(call, attempts, state)
        try:
            returned = self._function(*call.positional, **call.named)
            if inspect.isawaitable(returned):
                return self._loop.create_task(self._within_limit(call, returned))
            return self._done(self._outcomes(call, returned))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return self._done(call.raised(error))

    def _fill_arguments(self, call: _Call, attempts: list[Attempt], state: TrainerState) -> None:
        signature = self.signature
        of_the_call = {"trainer_state": state, "log_extra": call.log_extra, "log_metric": call.log_metric}
        row_names = dict.fromkeys(name for attempt in attempts for name in attempt.row)
        usual: dict[str, Any] = {}
        asked: dict[str, Any] = {name: value for name, value in of_the_call.items() if signature.names(name)}
        if signature.style == "trl":
            for name in row_names:
                usual[name] = [attempt.row.get(name) for attempt in attempts]
            usual |= of_the_call
        else:
            for argument, field in zip(signature.usual_arguments, VERL_ARGUMENTS, strict=True):
                usual[argument] = self._one_or_all([getattr(attempt, field) for attempt in attempts])
            for name in (*signature.required, *signature.optional):
                if name in row_names:
                    asked[name] = self._one_or_all([attempt.row.get(name) for attempt in attempts])
        call.positional, call.named = signature.arguments(usual, asked)

    def _one_or_all(self, values: list[Any]) -> Any:
        return values if self._batched else values[0]

    async def _within_limit(self, call: _Call, returned: Awaitable[Any]) -> list[Outcome]:
        """A call that is late is cancelled, and not waited for: it may catch the cancellation and go on."""
        task = self._loop.create_task(self._awaited(call, returned))
        deadline = self._loop.own_time() + self._limit.seconds
        while not task.done():
            seconds_left = deadline - self._loop.own_time()
            if seconds_left <= 0:
                task.cancel()
                return call.for_all(self._limit.exceeded)
            await asyncio.wait([task], timeout=seconds_left)
        return task.result()

    async def _awaited(self, call: _Call, returned: Awaitable[Any]) -> list[Outcome]:
        try:
            return self._outcomes(call, await returned)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return call.raised(error)

    def _outcomes(self, call: _Call, returned: Any) -> list[Outcome]:
        if self._batched:
            is_list = hasattr(returned, "__len__") and not isinstance(returned, Mapping)
            count = len(returned) if is_list else "no list of"
            if count != call.responses:
                detail = f"it returned {count} scores for {call.responses} responses"
                return call.for_all(Outcome(failure="fatal", detail=detail))
            scores = returned
        elif self.signature.by_position and isinstance(returned, tuple | list):
            scores = [returned[0]]
        else:
            scores = [returned]
        outcomes = []
        for index, score in enumerate(scores):
            outcome = Outcome.of(score)
            outcomes.append(replace(outcome, extras=call.logged(index) | outcome.extras))
        return outcomes

    def _done(self, outcomes: list[Outcome]) -> asyncio.Future[list[Outcome]]:
        future = self._loop.create_future()
        future.set_result(outcomes)
        return future


def _loaded(config: RewardConfig, name: str) -> Callable[..., Any]:
    path = config.custom_reward_function.path
    function = load_object(path, name, KEY) if path else default_compute_score
    if not config.sandbox_fusion.url or config.reward_manager.is_users or config.custom_reward_function.reward_kwargs:
        return function
    if function is code.compute_score:
        return code.compute_score_async
    return score_without_blocking if function is default_compute_score else function


def _judge_arguments(function: Callable[..., Any], config: RewardConfig, resources: Resources) -> dict[str, Any]:
    """Those that the function takes. As in verl, `**kwargs` takes the address and the tokenizer."""
    access = resources.judge
    if access is None or not callable(function):
        return {}
    parameters = inspect.signature(function).parameters
    arguments: dict[str, Any] = {}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "judge" in parameters:
        arguments["judge"] = Judge(access, config.judge.parameters)
        takes_any = False
    if takes_any or ROUTER_ADDRESS in parameters:
        arguments[ROUTER_ADDRESS] = access.address
    if takes_any or "reward_model_tokenizer" in parameters:
        arguments["reward_model_tokenizer"] = access.load_tokenizer()
    return arguments


def _with_prompt(attempt: Attempt) -> Attempt:
    return replace(attempt, solution_str=attempt.row["prompt_str"] + attempt.solution_str)
