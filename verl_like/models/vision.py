"""Images in a packed sequence. Features and positions are made for the whole of it, and then sliced together."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoProcessor

from verl_like.images import EncodedImage
from verl_like.models.attention import to_device

FAMILIES = ("qwen2_5_vl", "qwen3_vl", "idefics3")  # the last is SmolVLM's
Span = tuple[int, int, tuple[EncodedImage, ...]]  # where a prompt starts, where its last response ends, and its images


def has_vision(config: Any) -> bool:
    return config.model_type in FAMILIES


def image_parts(model: Any) -> dict[str, nn.Module]:
    """The children of the base model that only images use."""
    decoder = model.get_decoder()
    return {name: part for name, part in model.base_model.named_children() if part is not decoder}


def image_parameters(model: Any) -> Iterator[nn.Parameter]:
    for part in image_parts(model).values():
        yield from part.parameters()


class Vision:
    """What one model does with an image."""

    def __init__(self, model: Any, folder: Path, trust_remote_code: bool) -> None:
        self.model: Any = model.base_model
        self.token: int = model.config.image_token_id
        self._processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code).image_processor

    def pixels(self, picture: EncodedImage) -> tuple[dict[str, Tensor], int]:
        """The encoder's arguments, and the number of tokens that come of them."""
        inputs = self._processor([[picture.open()]], return_tensors="pt")
        if "image_grid_thw" in inputs:
            count = int(inputs["image_grid_thw"].prod()) // self._processor.merge_size**2
        else:
            count = inputs["pixel_values"].shape[1] * self.model.image_seq_len
        return {name: inputs[name] for name in inputs if name.startswith(("pixel_", "image_grid"))}, count

    def features(self, inputs: dict[str, Tensor]) -> Tensor:
        """[levels, tokens, hidden]: the embeddings, and then what Qwen3-VL adds after each of its first layers."""
        if any(parameter.requires_grad for parameter in self.model.get_encoder("image").parameters()):
            # The planner does not count the encoder's activations, so none are kept for the backward pass.
            return checkpoint(self._encoded, inputs, use_reentrant=False, preserve_rng_state=False)
        return self._encoded(inputs)

    def _encoded(self, inputs: dict[str, Tensor]) -> Tensor:
        output = self.model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([_rows(level) for level in levels])


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """[tokens, hidden]. transformers gives one tensor or one for each image, by family and by version."""
    joined = features if isinstance(features, Tensor) else torch.cat(list(features))
    return joined.flatten(0, -2)


class Images:
    """The images of `spans`, for the tokens `mine` of a sequence.

    A span's first placeholders are its images. One that the model has sampled later is a token like any other.
    """

    def __init__(
        self, vision: Vision, ids: Tensor, positions: Tensor, spans: Sequence[Span], mine: slice, device: torch.device
    ) -> None:
        self._vision, self._device = vision, device
        self._inputs: list[tuple[dict[str, Tensor], Tensor]] = []  # and which of the image's tokens are in `mine`
        self.shifts: list[int] = []  # for each span: the position of what follows its images, less the index
        multi_axis = hasattr(vision.model, "get_rope_index")
        positions = positions.repeat(3, 1, 1) if multi_axis else positions[None]
        is_image = torch.zeros_like(ids, dtype=torch.bool)
        for start, end, pictures in spans:
            inputs, counts = zip(*map(vision.pixels, pictures), strict=True)
            places = start + (ids[start:end] == vision.token).nonzero()[: sum(counts), 0]
            is_image[places] = True
            for pixels, own in zip(inputs, places.split(counts), strict=True):
                if (here := (own >= mine.start) & (own < mine.stop)).any():
                    self._inputs.append((pixels, here))
            shift, last = 0, int(places[-1]) + 1
            if multi_axis:
                grids = torch.cat([pixels["image_grid_thw"] for pixels in inputs])
                found, delta = vision.model.get_rope_index(
                    ids[None, start:last], is_image[None, start:last].int(), grids
                )
                shift = int(delta)
                positions[..., start:last] = found
                positions[..., last:end] += shift
            self.shifts.append(shift)
        self.positions = to_device(positions[..., mine].contiguous(), device)
        self._is_image = to_device(is_image[None, mine], device)

    def embedded(self, embeddings: Tensor) -> dict[str, Any]:
        """The decoder's arguments."""
        if not self._inputs:
            return {"inputs_embeds": embeddings}
        parts = []
        for pixels, here in self._inputs:
            moved = {name: to_device(tensor, self._device) for name, tensor in pixels.items()}
            parts.append(self._vision.features(moved)[:, to_device(here, self._device)])
        first, *deeper = torch.cat(parts, 1).to(embeddings.dtype)
        arguments: dict[str, Any] = {"inputs_embeds": embeddings.masked_scatter(self._is_image[..., None], first)}
        return arguments | ({"visual_pos_masks": self._is_image, "deepstack_visual_embeds": deeper} if deeper else {})
