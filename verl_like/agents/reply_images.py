"""Images that join an episode after the row's own, and their tokens."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from verl_like.data.images import with_grown_placeholders
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.images import EncodedImage, PromptImages


@dataclass(frozen=True)
class ReplyImage:
    encoded: EncodedImage
    tokens: list[int]  # what its placeholder grows to

    @classmethod
    def of(cls, source: Any, tokenizer: Tokenizer) -> "ReplyImage":
        """From a PIL image, a file's content or path, or a `data:` URL, which may stand under the key `url`."""
        if isinstance(source, cls):
            return source
        if not tokenizer.processor:
            raise InputError("A tool or an agent loop gave an image, but the model takes only text.")
        if isinstance(source, dict):
            source = source["url"]
        if isinstance(source, str) and source.startswith("data:"):
            source = base64.b64decode(source.partition(",")[2])
        if isinstance(source, bytes):
            encoded = EncodedImage(source)
        elif isinstance(source, str | Path):
            encoded = EncodedImage(Path(source)).loaded()
        else:
            encoded = EncodedImage.of(source)
        return cls(encoded, tokenizer.image_tokens(encoded.open()))


def grown(ids: list[int], images: Sequence[ReplyImage], placeholder: int) -> list[int]:
    """The ids of replies, with the tokens of each image in the place of its placeholder."""
    if not images:
        return ids
    if ids.count(placeholder) != len(images):
        raise InputError("A tool replied with an image, but the chat template does not show images in a tool's reply.")
    return with_grown_placeholders(ids, [image.tokens for image in images], placeholder)


@dataclass(frozen=True)
class PlacedImage:
    encoded: EncodedImage
    start: int  # of its tokens in the sequence
    end: int


class EpisodeImages:
    """As in verl, a loop lists all images of a sequence in their order. The row's own come first."""

    def __init__(self, tokenizer: Tokenizer, of_row: PromptImages | None) -> None:
        self._tokenizer = tokenizer
        self._of_row = of_row or PromptImages((), [], 0)

    def added(self, ids: np.ndarray, listed: Sequence[Any] | None) -> list[PlacedImage]:
        """Those of the `listed` images that are not the row's."""
        placed = []
        position = self._of_row.length
        for source in (listed or ())[len(self._of_row.pictures) :]:
            image = ReplyImage.of(source, self._tokenizer)
            start = self._next_placeholder(ids, position) - image.tokens.index(self._tokenizer.image_id)
            position = start + len(image.tokens)
            if ids[start:position].tolist() != image.tokens:
                raise InputError(
                    "An agent loop's ids lack the tokens that the processor gives for its images, in their order."
                )
            placed.append(PlacedImage(image.encoded, start, position))
        return placed

    def _next_placeholder(self, ids: np.ndarray, position: int) -> int:
        later = np.flatnonzero(ids[position:] == self._tokenizer.image_id)
        return position + int(later[0]) if len(later) else len(ids)

    def for_request(self, ids: np.ndarray, listed: Sequence[Any] | None) -> PromptImages | None:
        pictures = self._of_row.pictures
        collapsed_ids = list(self._of_row.collapsed_ids)
        length = self._of_row.length
        for image in self.added(ids, listed):
            pictures += (image.encoded,)
            collapsed_ids += [*ids[length : image.start].tolist(), self._tokenizer.image_id]
            length = image.end
        return PromptImages(pictures, collapsed_ids, length) if pictures else None
