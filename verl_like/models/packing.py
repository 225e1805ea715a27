"""A micro-batch as one sequence: `prompt, response 1, ..., response n, next prompt, ...`.

Each response's positions continue its prompt's. Its first token is predicted from the prompt's last position, and its
last token predicts nothing and is left out.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.batch import Batch, offsets_of, spans
from verl_like.models.attention import Segments, to_device
from verl_like.models.vision import Images, ImageSpan, Vision


@dataclass(frozen=True)
class Packed:
    """Everything that a forward pass needs, on the device. Under Ulysses, this rank's slice of it."""

    length: int  # of the whole sequence, without padding
    input_ids: Tensor  # [1, tokens]
    position_ids: Tensor  # [1, tokens]
    segments: Segments
    images: Images | None
    predictors: Tensor  # the positions that the head runs on
    labels: Tensor  # the ids that they predict
    places: Tensor  # where their results belong among the batch's response tokens
    num_response_tokens: int
    group: dist.ProcessGroup | None  # the ranks that share the sequence


def pack(
    batch: Batch, device: torch.device, group: dist.ProcessGroup | None = None, vision: Vision | None = None
) -> Packed:
    layout = _Layout(batch)
    ranks = 1 if group is None else group.size()
    rank = 0 if group is None else group.rank()
    tokens_per_rank = max(2, math.ceil(layout.length / ranks))  # a length of 1 would be compiled separately
    padded_length = tokens_per_rank * ranks
    own_slice = slice(rank * tokens_per_rank, (rank + 1) * tokens_per_rank)

    ids = layout.ids(padded_length)
    table = layout.segments(padded_length)
    positions = spans(table.prefix_lengths, table.lengths)
    images = None
    if vision and (batch.pictures or batch.reply_pictures):
        images = Images(vision, ids, positions, layout.image_spans(), own_slice, device)

    predictors = layout.predictors()
    on_this_rank = predictors // tokens_per_rank == rank
    places = (batch.mask & on_this_rank).nonzero()[:, 0]
    return Packed(
        length=layout.length,
        input_ids=to_device(ids[None, own_slice], device),
        position_ids=to_device(positions[None, own_slice], device),
        segments=Segments(table.lengths, table.prefix_starts, table.prefix_lengths, device, group),
        images=images,
        predictors=to_device(predictors[places] - own_slice.start, device),
        labels=to_device(batch.response_ids[places].long(), device),
        places=to_device(places, device),
        num_response_tokens=batch.num_tokens,
        group=group,
    )


class _SegmentTable(NamedTuple):
    """One entry per segment, in the order of the sequence. A response's prefix is its prompt; others have none."""

    lengths: Tensor
    prefix_starts: Tensor
    prefix_lengths: Tensor


class _Layout:
    """Where each prompt and each response lies in the whole sequence."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.fed_lengths = (batch.lengths - 1).clamp(min=0)  # of the responses, without their last tokens
        prompt_tokens_before = offsets_of(batch.prompt_lengths)
        response_tokens_before = offsets_of(self.fed_lengths)
        first_responses = torch.searchsorted(batch.groups, torch.arange(batch.num_groups))
        self.prompt_starts = prompt_tokens_before[:-1] + response_tokens_before[first_responses]
        self.response_starts = prompt_tokens_before[batch.groups + 1] + response_tokens_before[:-1]
        self.length = int(batch.prompt_lengths.sum() + self.fed_lengths.sum())

    def ids(self, padded_length: int) -> Tensor:
        batch = self.batch
        fed_ids = batch.response_ids[spans(batch.offsets[:-1], self.fed_lengths)]
        ids = torch.zeros(padded_length, dtype=torch.int64)
        ids[spans(self.prompt_starts, batch.prompt_lengths)] = batch.prompt_ids.long()
        ids[spans(self.response_starts, self.fed_lengths)] = fed_ids.long()
        return ids

    def segments(self, padded_length: int) -> _SegmentTable:
        """The prompts, the responses, and the padding that evens out the ranks. Empty ones are left out."""
        prompt_lengths = self.batch.prompt_lengths
        groups = self.batch.groups
        no_prefixes = torch.zeros_like(prompt_lengths)
        no_prefix = torch.tensor([0])
        starts = torch.cat([self.prompt_starts, self.response_starts, torch.tensor([self.length])])
        lengths = torch.cat([prompt_lengths, self.fed_lengths, torch.tensor([padded_length - self.length])])
        prefix_starts = torch.cat([no_prefixes, self.prompt_starts[groups], no_prefix])
        prefix_lengths = torch.cat([no_prefixes, prompt_lengths[groups], no_prefix])
        order = starts.argsort()
        order = order[lengths[order] > 0]
        return _SegmentTable(lengths[order], prefix_starts[order], prefix_lengths[order])

    def predictors(self) -> Tensor:
        """For each response token, the position that predicts it."""
        batch = self.batch
        predictors = spans(self.response_starts - 1, batch.lengths)
        answered = batch.lengths > 0
        first_tokens = batch.offsets[:-1][answered]
        last_of_prompts = self.prompt_starts + batch.prompt_lengths - 1
        predictors[first_tokens] = last_of_prompts[batch.groups[answered]]
        return predictors

    def image_spans(self) -> list[ImageSpan]:
        starts = self.prompt_starts.tolist()
        ends = [*starts[1:], self.length]
        of_groups = map(ImageSpan, starts, ends, self.batch.pictures)
        response_ends = (self.response_starts + self.fed_lengths).tolist()
        of_responses = map(ImageSpan, self.response_starts.tolist(), response_ends, self.batch.reply_pictures)
        with_images = [span for span in (*of_groups, *of_responses) if span.images]
        return sorted(with_images, key=lambda span: span.start)
