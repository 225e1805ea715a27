"""The length limit of a row: what is cut to meet it, and what need not even be tokenised."""

from dataclasses import dataclass
from typing import TypeVar

from verl_like.data.tokenizer import Tokenizer

Item = TypeVar("Item")

ALWAYS_TOKENISED = 100_000  # characters
SPARE_TOKENS = 64  # near a cut in the text, tokens may differ from those of the whole


@dataclass(frozen=True)
class Cut:
    """The tokens that a row loses."""

    start: int = 0
    end: int = 0

    def applied_to(self, tokens: list[Item]) -> list[Item]:
        return tokens[: self.start] + tokens[self.end :]


@dataclass(frozen=True)
class Abridged:
    """A text without the middle that no truncation would keep. Tokenising takes over 100 bytes for each character."""

    text: str
    start: int = 0  # of what was left out
    left_out: int = 0  # characters

    def position_of(self, position_in_whole: int) -> int:
        if position_in_whole <= self.start:
            return position_in_whole
        return max(self.start, position_in_whole - self.left_out)


def cut_span(length: int, room: int, side: str) -> tuple[int, int]:
    """The start and end of what a sequence loses on its `left`, in its `middle` or on its right, to fit `room`."""
    start = {"left": 0, "middle": room // 2}.get(side, room)
    return start, start + length - room


def abridged(text: str, limit: int, tokenizer: Tokenizer) -> Abridged:
    """Each end that is kept has over `limit` tokens, so the row is dropped, refused or cut as the whole would be."""
    if len(text) <= ALWAYS_TOKENISED:
        return Abridged(text)
    enough = limit + SPARE_TOKENS
    width = 4 * enough
    while 2 * width < len(text):
        head = text[:width]
        tail = text[-width:]
        if min(map(len, tokenizer.encode([head, tail], [True, True]))) > enough:
            placeholder = getattr(tokenizer.processor, "image_token", "")
            if placeholder:  # each image keeps one, also if an edge runs through it
                head += placeholder * (text.count(placeholder) - head.count(placeholder) - tail.count(placeholder))
            return Abridged(head + tail, width, len(text) - len(head) - len(tail))
        width *= 2
    return Abridged(text)
