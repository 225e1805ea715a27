"""Images in a packed sequence. Features and positions are made for the whole of it, and then sliced together."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoProcessor

from verl_like.images import EncodedImage
from verl_like.models.attention import to_device
from verl_like.models.families import family_of


class ImageSpan(NamedTuple):
    """A prompt with images, together with its responses; or a response in which tools replied with images."""

    start: int
    end: int
    images: tuple[EncodedImage, ...]


class ProcessedImage(NamedTuple):
    inputs: dict[str, Tensor]  # the encoder's arguments
    tokens: int  # how many it makes of them


def has_vision(config: Any) -> bool:
    return family_of(config).sees_images and getattr(config, "vision_config", None) is not None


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

    @property
    def has_grid_positions(self) -> bool:
        """Whether an image token's position has three axes: time, row and column."""
        return hasattr(self.model, "get_rope_index")

    def process(self, image: EncodedImage) -> ProcessedImage:
        processed = self._processor([[image.open()]], return_tensors="pt")
        if "image_grid_thw" in processed:
            tokens = int(processed["image_grid_thw"].prod()) // self._processor.merge_size**2
        else:
            tokens = processed["pixel_values"].shape[1] * self.model.image_seq_len
        inputs = {name: processed[name] for name in processed if name.startswith(("pixel_", "image_grid"))}
        return ProcessedImage(inputs, tokens)

    def grid_positions(self, ids: Tensor, is_image: Tensor, images: list[ProcessedImage]) -> tuple[Tensor, int]:
        """The tokens' positions as [3, 1, tokens], and by how much the positions of later tokens shift."""
        grids = torch.cat([image.inputs["image_grid_thw"] for image in images])
        positions, shift = self.model.get_rope_index(ids[None], is_image[None].int(), grids)
        return positions, int(shift)

    def features(self, inputs: dict[str, Tensor]) -> Tensor:
        """[levels, tokens, hidden]: the embeddings, and then what Qwen3-VL adds after each of its first layers."""
        if any(parameter.requires_grad for parameter in self.model.get_encoder("image").parameters()):
            # The planner does not count the encoder's activations, so none are kept for the backward pass.
            return checkpoint(self._encoded, inputs, use_reentrant=False, preserve_rng_state=False)
        return self._encoded(inputs)

    def _encoded(self, inputs: dict[str, Tensor]) -> Tensor:
        output = self.model.get_image_features(**inputs, return_dict=True)
        deeper_levels = getattr(output, "deepstack_features", None) or ()
        return torch.stack([_rows(level) for level in (output.pooler_output, *deeper_levels)])


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """[tokens, hidden]. transformers gives one tensor or one for each image, by family and by version."""
    joined = features if isinstance(features, Tensor) else torch.cat(list(features))
    return joined.flatten(0, -2)


class _PlacedImage(NamedTuple):
    inputs: dict[str, Tensor]
    in_slice: Tensor  # for each of its tokens, whether it lies in this rank's slice


class Images:
    """The images of a sequence, as far as their tokens lie in `own_slice`.

    A span's first placeholders are its images. One that the model has sampled later is a token like any other.
    """

    def __init__(
        self,
        vision: Vision,
        ids: Tensor,
        positions: Tensor,
        spans: Sequence[tuple[int, int, tuple[EncodedImage, ...]]],
        own_slice: slice,
        device: torch.device,
    ) -> None:
        self._vision = vision
        self._device = device
        self._placed: list[_PlacedImage] = []
        self.shifts: list[int] = []  # for each span: the position of what follows its images, less the index
        positions = positions.repeat(3, 1, 1) if vision.has_grid_positions else positions[None]
        is_image = torch.zeros_like(ids, dtype=torch.bool)
        for start, end, encoded_images in spans:
            images = [vision.process(image) for image in encoded_images]
            placeholders = start + (ids[start:end] == vision.token).nonzero()[:, 0]
            places = placeholders[: sum(image.tokens for image in images)]
            is_image[places] = True
            self._placed += _images_in_slice(images, places, own_slice)
            shift = 0
            if vision.has_grid_positions:
                with_images = slice(start, int(places[-1]) + 1)
                grid_positions, shift = vision.grid_positions(ids[with_images], is_image[with_images], images)
                positions[..., with_images] = grid_positions + positions[..., start, None]
                positions[..., with_images.stop : end] += shift
            self.shifts.append(shift)
        self.positions = to_device(positions[..., own_slice].contiguous(), device)
        self._is_image = to_device(is_image[None, own_slice], device)

    def embedded(self, embeddings: Tensor) -> dict[str, Any]:
        """The decoder's arguments."""
        if not self._placed:
            return {"inputs_embeds": embeddings}
        features = torch.cat([self._features(image) for image in self._placed], 1)
        first_level, *deeper_levels = features.to(embeddings.dtype)
        arguments: dict[str, Any] = {"inputs_embeds": embeddings.masked_scatter(self._is_image[..., None], first_level)}
        if deeper_levels:
            arguments["visual_pos_masks"] = self._is_image
            arguments["deepstack_visual_embeds"] = deeper_levels
        return arguments

    def _features(self, image: _PlacedImage) -> Tensor:
        inputs = {name: to_device(tensor, self._device) for name, tensor in image.inputs.items()}
        return self._vision.features(inputs)[:, to_device(image.in_slice, self._device)]


def _images_in_slice(images: list[ProcessedImage], places: Tensor, own_slice: slice) -> Iterator[_PlacedImage]:
    """`places` has the index in the sequence of every token of these images."""
    places_by_image = places.split([image.tokens for image in images])
    for image, own_places in zip(images, places_by_image, strict=True):
        in_slice = (own_places >= own_slice.start) & (own_places < own_slice.stop)
        if in_slice.any():
            yield _PlacedImage(image.inputs, in_slice)
