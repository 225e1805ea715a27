"""A tool that replies with images."""

import io
import zlib

from PIL import Image

from support.agents import BaseTool, ToolResponse
from support.vision import png


class Camera(BaseTool):
    """Without arguments, the image and its size follow from the episode's tokens so far."""

    async def execute(self, instance_id, parameters, **keywords):
        seed = zlib.crc32(str(keywords["agent_data"].prompt_ids).encode())
        widths = parameters.get("widths", [16 + 8 * (seed % 3)])
        images = [Image.open(io.BytesIO(png(seed + number, width))) for number, width in enumerate(widths)]
        return ToolResponse(text=parameters.get("say", "seen"), image=images), 0.0, {}
