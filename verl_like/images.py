"""Images as they travel: encoded, and decoded only where they are used."""

import io
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class EncodedImage:
    source: bytes | Path
    min_pixels: int | None = None
    max_pixels: int | None = None

    @classmethod
    def of(cls, image: Any) -> "EncodedImage":
        """From a PIL image, without loss."""
        png = io.BytesIO()
        (image.convert("RGB") if image.mode == "CMYK" else image).save(png, "PNG")
        return cls(png.getvalue())

    def loaded(self) -> "EncodedImage":
        """With the file's content, so that other machines need not see the file."""
        return replace(self, source=self.content()) if isinstance(self.source, Path) else self

    def content(self) -> bytes:
        return self.source.read_bytes() if isinstance(self.source, Path) else self.source

    def open(self) -> Any:
        """An upright RGB image within the limits. What was transparent is white."""
        from PIL import Image, ImageOps

        with Image.open(self.source if isinstance(self.source, Path) else io.BytesIO(self.source)) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        pixels = image.width * image.height
        wanted = min(max(pixels, self.min_pixels or 0), self.max_pixels or math.inf)
        if wanted == pixels:
            return image.convert("RGB")
        scale = math.sqrt(wanted / pixels)
        width = max(1, int(image.width * scale))
        height = max(1, int(image.height * scale))
        return image.convert("RGB").resize((width, height))


@dataclass(frozen=True, eq=False)
class PromptImages:
    """The images of a prompt. In its ids, each has grown from one placeholder to as many tokens as it needs."""

    pictures: tuple[EncodedImage, ...]
    collapsed_ids: list[int]  # the prompt with one placeholder each
    length: int  # of the grown prompt

    def loaded(self) -> "PromptImages":
        return replace(self, pictures=tuple(image.loaded() for image in self.pictures))
