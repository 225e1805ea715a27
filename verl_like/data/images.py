"""A row's images: finding them, and giving each its tokens in the prompt."""

import base64
import io
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from verl_like.config.data import DataConfig
from verl_like.data.files import Record
from verl_like.data.tokenizer import Messages, Tokenizer
from verl_like.images import EncodedImage, PromptImages

MARKER = "<image>"


def take_pictures(
    record: Record, content: str | Messages, config: DataConfig, tokenizer: Tokenizer
) -> tuple[Record, str | Messages, tuple[EncodedImage, ...]]:
    """The row without its images, the prompt with a placeholder for each, and the images in their order."""
    if record.columns.get(config.video_key):
        raise record.error("videos are not supported.")
    column = record.columns.get(config.image_key)
    listed = list(column) if isinstance(column, list | tuple) else [column] * (column not in (None, ""))
    messages = [] if isinstance(content, str) else content
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    if not listed and not any(map(_is_image, parts)) and not tokenizer.processor:
        return record, content, ()
    if not tokenizer.processor:
        raise record.error("the row has an image, but the model takes only text.")

    sources: list[Any] = []
    if isinstance(content, str):
        sources = [None] * content.count(MARKER)
        content = content.replace(MARKER, _placeholder(tokenizer))
    else:
        content = [_with_placeholders(message, sources) for message in content]
    if (markers := sources.count(None)) != len(listed):
        raise record.error(
            f"the prompt has {markers} {MARKER}, and the column {config.image_key!r} {len(listed)} image(s)."
        )
    given = iter(listed)
    pictures = tuple(_picture(record, next(given) if source is None else source) for source in sources)
    return (
        replace(record, columns={k: v for k, v in record.columns.items() if k != config.image_key}),
        content,
        pictures,
    )


def grown_tokens(
    record: Record, ids: list[int], pictures: tuple[EncodedImage, ...], tokenizer: Tokenizer
) -> list[list[int]]:
    """For each image, the tokens that take its placeholder's place. This also proves that it can be read."""
    if not pictures:
        return []
    if (count := ids.count(tokenizer.image_id)) != len(pictures):
        raise record.error(f"the chat template gave {count} placeholder(s) for {len(pictures)} image(s).")
    found = []
    for number, picture in enumerate(pictures, 1):
        try:
            found.append(tokenizer.image_tokens(picture.open()))
        except Exception as error:  # a decoder may raise anything
            raise record.error(f"image {number} cannot be used: {error}.") from None
    return found


def with_images(
    ids: list[int], pictures: tuple[EncodedImage, ...], grown: list[list[int]], tokenizer: Tokenizer
) -> tuple[list[int], PromptImages | None]:
    if not pictures:
        return ids, None
    token, each = tokenizer.image_id, iter(grown)
    whole = [part for found in ids for part in (next(each) if found == token else [found])]
    return whole, PromptImages(pictures, ids, len(whole))


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def _placeholder(tokenizer: Tokenizer) -> str:
    token = getattr(tokenizer.processor, "image_token", "")
    return f"<|vision_start|>{token}<|vision_end|>" if token == "<|image_pad|>" else token


def _with_placeholders(message: dict[str, Any], sources: list[Any]) -> dict[str, Any]:
    """Adds each image that the message holds to `sources`, or None where it refers to the column."""
    content = message["content"]
    if isinstance(content, str) and MARKER not in content:
        return message
    parts: list[Any] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if _is_image(part):
            sources.append(
                part if any(part.get(key) for key in ("image", "image_url", "url", "path", "bytes")) else None
            )
            parts.append({"type": "image"})
        elif isinstance(part, dict) and MARKER in (text := part.get("text") or ""):
            sources += [None] * text.count(MARKER)
            pieces = filter(None, re.split(f"({MARKER})", text))
            parts += [{"type": "image"} if piece == MARKER else {"type": "text", "text": piece} for piece in pieces]
        else:
            parts.append(part)
    return message | {"content": parts}


def _picture(record: Record, source: Any) -> EncodedImage:
    if isinstance(source, dict):
        inner = next((source[key] for key in ("bytes", "image", "image_url", "url", "path") if source.get(key)), None)
        return replace(
            _picture(record, inner), min_pixels=source.get("min_pixels"), max_pixels=source.get("max_pixels")
        )
    if isinstance(source, bytes):
        return EncodedImage(source)
    if hasattr(source, "save"):  # a PIL image
        (source.convert("RGB") if source.mode == "CMYK" else source).save(stored := io.BytesIO(), "PNG")
        return EncodedImage(stored.getvalue())
    if not isinstance(source, str | Path):
        raise record.error(f"an image must be a path, bytes or a PIL image, not {source!r:.60}.")
    name = str(source)
    if name.startswith(("http://", "https://")):
        raise record.error(f"images are not downloaded. Store {name:.100} in a file.")
    try:
        if name.startswith("data:"):
            return EncodedImage(base64.b64decode(name.partition(",")[2]))
        path = Path(name.removeprefix("file://")).expanduser()
        return EncodedImage(
            next(found for found in (path, Path(record.file).parent / path) if found.is_file()).resolve()
        )
    except (StopIteration, OSError, ValueError):
        raise record.error(f"there is no image {name:.200}, here or beside the data file.") from None
