"""What an agent is given, and what comes of it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from verl_like.images import EncodedImage
from verl_like.rollout.engine import Completion, Request


@dataclass(frozen=True, eq=False)
class Task(Request):
    """`max_tokens` is the budget of all turns together, observations included."""

    agent: str = "single_turn_agent"
    row: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """Of a tool, an interaction or an agent. A `mistake` is the model's: the tool was not at fault."""

    name: str  # empty if the call never reached a tool
    result: Literal["ok", "error", "timeout", "mistake", "dropped"]
    seconds: float = 0.0
    of_interaction: bool = False  # or of an agent
    detail: str = ""  # of an error or a timeout, fit for the console


@dataclass(frozen=True, eq=False)
class Episode(Completion):
    """Its own tokens are those of its last sequence. Of the `earlier` ones, only what concerns tokens is read."""

    prompt_ids: np.ndarray
    mask: np.ndarray  # true on the tokens that the model sampled
    num_turns: int
    reward: float | dict[str, Any] | None  # set by a loop that scores its own episodes
    extra_fields: dict[str, Any]
    calls: list[Call]
    messages: list[dict[str, Any]] = field(default_factory=list)  # the turns after the prompt; from the built-in loops
    broken_by: Call | None = None  # the failure of an interaction or an agent that cut it short
    earlier: tuple["Episode", ...] = ()
    turn_rewards: np.ndarray | None = None  # for each token: the part of the score that was earned there
    notes: list[str] = field(default_factory=list)  # for the console, which shows each of them once
    images: tuple[EncodedImage, ...] = ()  # those that follow the row's own
    images_start: int = 0  # the first of their tokens, counted from the start of the prompt


def sequences_in(completion: Completion) -> tuple[Completion, ...]:
    """In the order in which they are trained."""
    return (*completion.earlier, completion) if isinstance(completion, Episode) else (completion,)
