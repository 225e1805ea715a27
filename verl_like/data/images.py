"""A row's images: finding them, and giving each its tokens in the prompt."""

import base64
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from verl_like.config.data import DataConfig
from verl_like.data.chats import is_image
from verl_like.data.embedded import structure_in
from verl_like.data.files import Record
from verl_like.data.template import Message, Messages
from verl_like.data.tokenizer import Tokenizer
from verl_like.images import EncodedImage, PromptImages

MARKER = "<image>"
SINGLE_IMAGE_COLUMN = "image"  # in TRL's data sets
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")


@dataclass(frozen=True)
class Illustrated:
    record: Record  # without the column of images
    content: str | Messages  # with a placeholder for each image
    images: tuple[EncodedImage, ...] = ()  # in the order of the placeholders


def take_images(record: Record, content: str | Messages, config: DataConfig, tokenizer: Tokenizer) -> Illustrated:
    if _listed(record.columns.get(config.video_key)):
        raise record.error("videos are not supported.")
    column = config.image_key
    if not tokenizer.processor:
        # A message's content is a list only if it holds an image.
        has_parts = not isinstance(content, str) and any(isinstance(message["content"], list) for message in content)
        if has_parts or _listed(record.columns.get(column)):
            raise record.error("the row has an image, but the model takes only text.")
        return Illustrated(record, content)

    sources: list[Any] = []  # None where the prompt refers to the column
    if isinstance(content, str):
        sources = [None] * content.count(MARKER)
        content = content.replace(MARKER, _placeholder(tokenizer))
    else:
        content = [_with_placeholders(message, sources) for message in content]
    if column not in record.columns and SINGLE_IMAGE_COLUMN in record.columns and len(sources) == sources.count(None):
        column = SINGLE_IMAGE_COLUMN
    listed = _listed(record.columns.get(column))
    markers = sources.count(None)
    if markers != len(listed):
        raise record.error(f"the prompt has {markers} {MARKER}, and the column {column!r} {len(listed)} image(s).")
    from_column = iter(listed)
    images = tuple(_image(record, next(from_column) if source is None else source) for source in sources)
    other_columns = {name: value for name, value in record.columns.items() if name != column}
    return Illustrated(replace(record, columns=other_columns), content, images)


def grown_tokens(
    record: Record, ids: list[int], images: tuple[EncodedImage, ...], tokenizer: Tokenizer
) -> list[list[int]]:
    """For each image, the tokens that take its placeholder's place. This also proves that it can be read."""
    if not images:
        return []
    placeholders = ids.count(tokenizer.image_id)
    if placeholders != len(images):
        raise record.error(f"the chat template gave {placeholders} placeholder(s) for {len(images)} image(s).")
    grown = []
    for number, image in enumerate(images, 1):
        try:
            grown.append(tokenizer.image_tokens(image.open()))
        except Exception as error:  # a decoder may raise anything
            raise record.error(f"image {number} cannot be used: {error}.") from None
    return grown


def with_images(
    ids: list[int], images: tuple[EncodedImage, ...], grown: list[list[int]], tokenizer: Tokenizer
) -> tuple[list[int], PromptImages | None]:
    """The ids with each placeholder grown."""
    if not images:
        return ids, None
    grown_ids = with_grown_placeholders(ids, grown, tokenizer.image_id)
    return grown_ids, PromptImages(images, ids, len(grown_ids))


def with_grown_placeholders(ids: list[int], grown: list[list[int]], placeholder: int) -> list[int]:
    image_tokens = iter(grown)
    grown_ids: list[int] = []
    for token in ids:
        grown_ids += next(image_tokens) if token == placeholder else [token]
    return grown_ids


def _listed(cell: Any) -> list[Any]:
    cell = structure_in(cell)
    if isinstance(cell, list | tuple):
        return list(cell)
    return [] if cell in (None, "") else [cell]


def _placeholder(tokenizer: Tokenizer) -> str:
    token = getattr(tokenizer.processor, "image_token", "")
    return f"<|vision_start|>{token}<|vision_end|>" if token == "<|image_pad|>" else token


def _with_placeholders(message: Message, sources: list[Any]) -> Message:
    """Adds each image that the message holds to `sources`, or None where it refers to the column."""
    content = message["content"]
    if isinstance(content, str):
        if MARKER not in content:
            return message
        content = [{"type": "text", "text": content}]
    parts: list[Any] = []
    for part in content:
        if is_image(part):
            holds_its_image = any(part.get(key) for key in _SOURCE_KEYS)
            sources.append(part if holds_its_image else None)
            parts.append({"type": "image"})
            continue
        for piece in re.split(f"({MARKER})", part["text"]):
            if piece == MARKER:
                sources.append(None)
                parts.append({"type": "image"})
            elif piece:
                parts.append({"type": "text", "text": piece})
    return message | {"content": parts}


def _image(record: Record, source: Any) -> EncodedImage:
    if isinstance(source, dict):
        inner = next((source[key] for key in _SOURCE_KEYS if source.get(key)), None)
        return replace(_image(record, inner), min_pixels=source.get("min_pixels"), max_pixels=source.get("max_pixels"))
    if isinstance(source, bytes):
        return EncodedImage(source)
    if hasattr(source, "save"):  # a PIL image
        return EncodedImage.of(source)
    if not isinstance(source, str | Path):
        raise record.error(f"an image must be a path, bytes or a PIL image, not {source!r:.60}.")
    return _named_image(record, str(source))


def _named_image(record: Record, name: str) -> EncodedImage:
    if name.startswith(("http://", "https://")):
        raise record.error(f"images are not downloaded. Store {name:.100} in a file.")
    missing = record.error(f"there is no image {name:.200}, here or beside the data file.")
    try:
        if name.startswith("data:"):
            return EncodedImage(base64.b64decode(name.partition(",")[2]))
        path = Path(name.removeprefix("file://")).expanduser()
        for candidate in (path, Path(record.file).parent / path):
            if candidate.is_file():
                return EncodedImage(candidate.resolve())
    except (OSError, ValueError):
        raise missing from None
    raise missing
