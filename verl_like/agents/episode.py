"""What an agent is given, and what comes of it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from verl_like.rollout.engine import Completion, Request


@dataclass(frozen=True, eq=False)
class Task(Request):
    """`max_tokens` is the budget of all turns together, observations included."""

    agent: str = "single_turn_agent"
    row: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """Of a tool or an interaction. A `mistake` is the model's: the tool was not at fault."""

    name: str  # empty if the call never reached a tool
    result: Literal["ok", "error", "timeout", "mistake", "dropped"]
    seconds: float = 0.0
    of_interaction: bool = False
    detail: str = ""  # of an error or a timeout, fit for the console


@dataclass(frozen=True, eq=False)
class Episode(Completion):
    prompt_ids: np.ndarray
    mask: np.ndarray  # true on the tokens that the model sampled
    num_turns: int
    reward: float | None  # set by a loop that scores its own episodes
    extra_fields: dict[str, Any]
    calls: list[Call]
    messages: list[dict[str, Any]] = field(default_factory=list)  # the turns after the prompt; only from `tool_agent`
    broken_by: Call | None = None  # the failure of an interaction that cut it short
