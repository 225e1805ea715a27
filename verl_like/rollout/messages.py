"""What the driver tells an engine, and what the engine reports back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from verl_like.rollout.engine import Completion, Request


class VersionSpan(NamedTuple):
    """Adjacent sampled tokens that the same weights drew. The weights after step N have version N."""

    version: int
    tokens: int


def merged(spans: Iterable[VersionSpan]) -> tuple[VersionSpan, ...]:
    """Without empty spans, and with neighbours of one version joined."""
    joined: list[VersionSpan] = []
    for span in spans:
        if joined and joined[-1].version == span.version:
            joined[-1] = VersionSpan(span.version, joined[-1].tokens + span.tokens)
        elif span.tokens:
            joined.append(span)
    return tuple(joined)


@dataclass(frozen=True)
class Drawn:
    """A response, or the part of it that was drawn before a pause."""

    completion: Completion
    versions: tuple[VersionSpan, ...] = ()

    @classmethod
    def by(cls, version: int, completion: Completion) -> "Drawn":
        return cls(completion, merged([VersionSpan(version, len(completion.token_ids))]))

    @property
    def is_paused(self) -> bool:
        return self.completion.finish_reason == "abort"

    def after(self, earlier: "Drawn | None") -> "Drawn":
        """With the tokens that were drawn before the last pause."""
        if earlier is None or not len(earlier.completion.token_ids):
            return self
        first = earlier.completion
        second = self.completion
        if not len(second.token_ids):
            return Drawn(replace(first, finish_reason=second.finish_reason), earlier.versions)
        whole = replace(
            second,
            token_ids=np.concatenate([first.token_ids, second.token_ids]),
            log_probs=_joined(first.log_probs, second.log_probs),
            routes=_joined(first.routes, second.routes),
            kept_ids=_joined(first.kept_ids, second.kept_ids),
        )
        return Drawn(whole, merged(earlier.versions + self.versions))

    def resuming(self, request: Request) -> Request:
        """The request for the rest of this response."""
        return replace(request, drawn_ids=self.completion.token_ids)


def _joined(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    return None if first is None or second is None else np.concatenate([first, second])


@dataclass(frozen=True)
class Instruction:
    """Its parts are followed in this order."""

    abort: Sequence[int] = ()
    give_back: int = 0  # this many of the requests that have not started, for another engine
    add: Sequence[Request] = ()
    pause: bool = False  # report what has been drawn so far, and stop serving


@dataclass
class Report:
    """What has happened in one engine since its last report."""

    drawn: list[Drawn] = field(default_factory=list)
    given_back: list[int] = field(default_factory=list)
    instructions: int = 0  # that it has followed
    waiting: int = 0  # requests that have not started, at present
    busy_seconds: float = 0.0
    lost: bool = False  # the engine has failed, and all its requests are gone
