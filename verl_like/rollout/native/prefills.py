"""What the device must do before newly admitted requests can decode."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from verl_like.images import EncodedImage


@dataclass(eq=False)
class Prefix:
    """Tokens whose pages the requests of a group share."""

    ids: np.ndarray
    pages: np.ndarray
    images: tuple[EncodedImage, ...]
    shift: int = 0  # of the positions after its images; known after the prefill

    def equals(self, ids: np.ndarray, images: tuple[EncodedImage, ...]) -> bool:
        return np.array_equal(self.ids, ids) and self.images == images


@dataclass(frozen=True, eq=False)
class Run:
    """Tokens to prefill: a prefix, or what a resumed response has after its prefix.

    A response's run attends to the run of its prefix, which is the last one before it that starts at position 0.
    """

    prefix: Prefix
    ids: np.ndarray
    start: int  # the position of its first token
    pages: np.ndarray  # of the whole sequence, from position 0


class Start(NamedTuple):
    """Where a request's recurrent states go, and what it has in the cache."""

    state: int
    prefix: Prefix
    own_run: Run | None


class PageCopy(NamedTuple):
    source: int
    target: int


class PartialCopy(NamedTuple):
    source: int
    target: int
    tokens: int  # from the page's start


@dataclass
class Admission:
    """The prefills come first. Then each response gets the last page of its prefix, to continue it in its own copy."""

    prefills: list[Run] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)
    partial_copies: list[PartialCopy] = field(default_factory=list)  # into pages whose rest a prefill has written
    slots_with_images: dict[int, Prefix] = field(default_factory=dict)  # they need their prefix's shift
    prefixes: dict[int, Prefix] = field(default_factory=dict)  # of the requests that start, by their ids
    starts: list[Start] = field(default_factory=list)
    tokens: int = 0  # counted against the limit of one prefill

    def has_run_of(self, prefix: Prefix | None) -> bool:
        return bool(self.prefills) and self.prefills[-1].prefix is prefix
