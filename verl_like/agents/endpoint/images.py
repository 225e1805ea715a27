"""Images in OpenAI's messages. All of an agent's come through its calls, the row's own too."""

import base64
from typing import Any

from verl_like.agents.reply_images import ReplyImage
from verl_like.data.chats import is_image
from verl_like.data.prompts import Prompt
from verl_like.data.template import Messages
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError, summary
from verl_like.images import EncodedImage


def with_data_urls(prompt: Prompt) -> Messages:
    """The messages of a row with images, as an agent can send them."""
    assert prompt.images is not None and not isinstance(prompt.content, str)
    urls = map(_data_url, prompt.images.pictures)
    messages = []
    for message in prompt.content:
        content = message["content"]
        if not isinstance(content, str):
            content = [_image_part(next(urls)) if is_image(part) else part for part in content]
        messages.append(message | {"content": content})
    return messages


def take_images(messages: Messages, tokenizer: Tokenizer) -> tuple[Messages, list[ReplyImage]]:
    """The messages with a placeholder for each image, and the images."""
    with_placeholders = []
    images = []
    for message in messages:
        content = message["content"]
        if not isinstance(content, str):
            images += [_image(part, tokenizer) for part in content if is_image(part)]
            content = [{"type": "image"} if is_image(part) else part for part in content]
        with_placeholders.append(message | {"content": content})
    return with_placeholders, images


def _data_url(image: EncodedImage) -> str:
    if image.min_pixels or image.max_pixels:
        image = EncodedImage.of(image.open())
    assert isinstance(image.source, bytes)
    return "data:image;base64," + base64.b64encode(image.source).decode()


def _image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def _image(part: dict[str, Any], tokenizer: Tokenizer) -> ReplyImage:
    """A request makes the engine's process read no file, and download nothing."""
    if not tokenizer.processor:
        raise InputError("the model takes only text.")
    source = part.get("image_url")
    url = source.get("url") if isinstance(source, dict) else source
    if not isinstance(url, str) or not url.startswith("data:"):
        raise InputError("an image must be a `data:` URL under `image_url`.")
    try:
        return ReplyImage.of(url, tokenizer)
    except Exception as error:  # a decoder may raise anything
        raise InputError(f"an image cannot be read: {summary(error)}.") from None
