"""Where a packed sequence's tokens lie for the delta layers.

A response starts from its prompt's last state, so all prompts run first, and then all responses. That is the running
order. A place is an index into the packed sequence itself.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from verl_like.batch import offsets_of, spans
from verl_like.models.attention import Segments, to_device
from verl_like.models.delta_rule import CHUNK


class Wave(NamedTuple):
    """Segments that run at once."""

    lengths: list[int]
    offsets: Tensor
    chunks: Tensor  # [chunks, 2]: the segment of each, and its number within that


class Borrowed(NamedTuple):
    """The taps with which the responses' first tokens read their prompts' last ones."""

    taps: Tensor
    readers: Tensor  # for each tap, its token in running order
    lenders: Tensor  # for each tap, an index into `places`
    places: Tensor  # the distinct ones that are read


class DeltaLayout:
    def __init__(self, segments: Segments, taps: int) -> None:
        """A segment's prefix must be the last segment before it that has none. `taps` are the convolution's."""
        device = segments.query_offsets.device
        lengths = torch.tensor(segments.query_lengths)
        prefix_lengths = torch.tensor(segments.key_lengths) - lengths
        starts = offsets_of(lengths)[:-1]
        is_response = prefix_lengths > 0
        prompt_of = (~is_response).cumsum(0) - 1
        prompt_ends = (starts + lengths)[~is_response][prompt_of]
        self.prompts = _wave(lengths[~is_response], device)
        self.responses = _wave(lengths[is_response], device)
        self.prompt_of_responses = to_device(prompt_of[is_response], device)

        self.segment_order = is_response.int().argsort(stable=True)
        segment = self.segment_order.repeat_interleave(lengths[self.segment_order])
        places = spans(starts[self.segment_order], lengths[self.segment_order])
        depths = places - starts[segment]
        self.places = to_device(places, device)  # of the tokens in running order
        self.depths = to_device(depths, device)  # how many tokens of its own segment each follows

        tap_depths = depths[:, None] + torch.arange(1 - taps, 1)
        sources = torch.where(tap_depths >= 0, starts[segment, None], prompt_ends[segment, None]) + tap_depths
        exists = tap_depths >= -prefix_lengths[segment, None]
        self.sources = to_device(sources.masked_fill(~exists, -1), device)  # [tokens, taps]: the place that each reads

        readers, borrowing_taps = (exists & (tap_depths < 0)).nonzero().T
        lent_places, lenders = sources[readers, borrowing_taps].unique(return_inverse=True)
        columns = (borrowing_taps, readers, lenders, lent_places)
        self.borrowed = Borrowed(*(to_device(column.contiguous(), device) for column in columns))


def windows(mixed: Tensor, sources: Tensor) -> Tensor:
    """[tokens, taps, channels]: what `sources` names, and 0 before the start of a sequence."""
    return mixed[sources].masked_fill(sources[..., None] < 0, 0)


def _wave(lengths: Tensor, device: torch.device) -> Wave:
    counts = (lengths + CHUNK - 1) // CHUNK
    chunks = torch.stack([torch.repeat_interleave(counts), spans(torch.zeros_like(counts), counts)], 1)
    return Wave(lengths.tolist(), to_device(offsets_of(lengths), device), to_device(chunks, device))
