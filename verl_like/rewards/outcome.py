"""What a reward function is given and what comes of it."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from verl_like.config.reward import ShapingConfig
from verl_like.errors import excerpt, users_traceback

Failure = Literal["timeout", "error", "invalid", "outage", "fatal"]
TRAJECTORY = "_trajectory"  # the entry of `Attempt.row` that a reward manager class asks for


class Outage(Exception):
    """A judge or a sandbox gave no usable answer. That says nothing about the response, so it is never a score."""


class Unusable(Outage):
    """Nor would it answer later: a key is wrong, for instance. The run stops."""


@dataclass(frozen=True)
class Attempt:
    """One response, with what its row says."""

    origin: str  # file and row, for messages
    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]
    row: dict[str, Any] = field(default_factory=dict)  # the further arguments that the functions ask for, by name


@dataclass(frozen=True)
class TrainerState:
    """How far the run is, under the names of transformers' `TrainerState`."""

    global_step: int = 0  # steps that are done
    max_steps: int = 1
    epoch: float = 0.0


@dataclass(frozen=True)
class Outcome:
    score: float | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    failure: Failure | None = None  # a fatal one stops the run under any policy
    detail: str = ""
    failed_lookup: str | None = None  # the expression, if the error is a key that the function was not given

    @classmethod
    def of(cls, returned: Any) -> "Outcome":
        """From a number, or a mapping with `score`. A bare number is also recorded as `acc`."""
        if isinstance(returned, Mapping):
            extras = plain(returned)
            score = extras.get("score")
        else:
            score = plain(returned)
            extras = {"acc": score}
        if not isinstance(score, int | float) or not math.isfinite(score):
            shown = excerpt(reprlib.repr(returned), 200)
            return cls(failure="invalid", detail=f"it returned {shown}, which has no finite score")
        return cls(float(score), extras)

    @classmethod
    def raised(cls, error: BaseException, failed_lookup: str | None = None) -> "Outcome":
        if isinstance(error, Outage):
            return cls(failure="fatal" if isinstance(error, Unusable) else "outage", detail=str(error))
        return cls(failure="error", detail=f"it raised:\n{users_traceback(error)}", failed_lookup=failed_lookup)


@dataclass(frozen=True)
class TimeLimit:
    key: str  # the setting, under `reward.`
    seconds: float

    @property
    def exceeded(self) -> Outcome:
        return Outcome(failure="timeout", detail=f"it took longer than reward.{self.key}={self.seconds:g} s")


def with_overlong_penalty(outcome: Outcome, length: int, config: ShapingConfig) -> Outcome:
    """DAPO's soft limit on the length (Yu et al., 2025)."""
    buffer = config.overlong_buffer_cfg
    if not buffer.enable or outcome.score is None:
        return outcome
    free_length = (config.max_resp_len or 0) - buffer.len
    penalty = min(0.0, -buffer.penalty_factor * (length - free_length) / buffer.len)
    logged = {"overlong_reward": penalty, "overlong": penalty < 0} if buffer.log else {}
    return replace(outcome, score=outcome.score + penalty, extras=outcome.extras | logged)


def plain(value: Any) -> Any:
    """Only JSON's types leave the scoring process, so the driver needs none of the user's classes."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return float(value) if hasattr(value, "__float__") else str(value)
