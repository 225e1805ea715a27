"""What a reward function is given and what comes of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Failure = Literal["timeout", "error", "invalid", "fatal"]


@dataclass(frozen=True)
class Attempt:
    """One response, with what its row says."""

    origin: str  # file and row, for messages
    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]
    prompt: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    response_ids: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    score: float | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    failure: Failure | None = None  # a fatal one stops the run under any policy
    detail: str = ""

    @classmethod
    def of(cls, returned: Any) -> "Outcome":
        """From a number, or a mapping with `score`. A bare number is also recorded as `acc`."""
        if isinstance(returned, Mapping):
            extras = {str(name): _plain(value) for name, value in returned.items()}
            score = extras.get("score")
        else:
            score = _plain(returned)
            extras = {"acc": score}
        if not isinstance(score, int | float) or not math.isfinite(score):
            return cls(failure="invalid", detail=f"it returned {returned!r:.200}, which has no finite score")
        return cls(float(score), extras)


def _plain(value: Any) -> Any:
    """Only JSON's types leave the scoring process, so the driver needs none of the user's classes."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return float(value) if hasattr(value, "__float__") else str(value)
