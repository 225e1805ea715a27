"""A micro-batch as one sequence: `prompt, response 1, ..., response n, next prompt, ...`.

Each response's positions continue its prompt's. Its first token is predicted from the prompt's last position, and its
last token predicts nothing and is left out.
"""

import torch
import torch.distributed as dist

from verl_like.batch import Batch, offsets_of, spans
from verl_like.models.attention import Segments, to_device
from verl_like.models.vision import Images, Vision


class Packed:
    """Everything that a forward pass needs, on the device. Under Ulysses, this rank's slice of it."""

    def __init__(
        self, batch: Batch, device: torch.device, group: dist.ProcessGroup | None = None, vision: Vision | None = None
    ) -> None:
        ranks, rank = (group.size(), group.rank()) if group is not None else (1, 0)
        prompt_lengths, fed = batch.prompt_lengths, (batch.lengths - 1).clamp(min=0)
        before = offsets_of(fed)
        first_sample = torch.searchsorted(batch.groups, torch.arange(batch.num_groups))
        prompt_starts = offsets_of(prompt_lengths)[:-1] + before[first_sample]
        response_starts = offsets_of(prompt_lengths)[batch.groups + 1] + before[:-1]
        own_prompt_starts, own_prompt_lengths = prompt_starts[batch.groups], prompt_lengths[batch.groups]
        self.length = int(prompt_lengths.sum() + fed.sum())
        width = max(2, -(-self.length // ranks))  # a length of 1 would be compiled separately

        # The segments: prompts, responses, and the padding that evens out the ranks.
        none = torch.zeros_like(prompt_lengths)
        padding = torch.tensor([[self.length], [width * ranks - self.length], [0], [0]])
        prompts = torch.stack([prompt_starts, prompt_lengths, none, none])
        responses = torch.stack([response_starts, fed, own_prompt_starts, own_prompt_lengths])
        table = torch.cat([prompts, responses, padding], 1)
        table = table[:, table[1] > 0]
        _, lengths, prefix_starts, prefix_lengths = table[:, table[0].argsort()]
        self.segments = Segments(lengths, prefix_starts, prefix_lengths, device, group)

        ids = torch.zeros(width * ranks, dtype=torch.int64)
        ids[spans(prompt_starts, prompt_lengths)] = batch.prompt_ids.long()
        ids[spans(response_starts, fed)] = batch.response_ids[spans(batch.offsets[:-1], fed)].long()
        mine = slice(rank * width, (rank + 1) * width)
        self.input_ids = to_device(ids[None, mine], device)
        positions = spans(prefix_lengths, lengths)
        self.position_ids = to_device(positions[None, mine], device)
        self.images = None
        if vision and batch.pictures:
            bounds = [*prompt_starts.tolist(), self.length]
            pictured = [span for span in zip(bounds, bounds[1:], batch.pictures, strict=False) if span[2]]
            self.images = Images(vision, ids, positions, pictured, mine, device)

        predictors = spans(response_starts - 1, batch.lengths)
        answered = batch.lengths > 0
        predictors[batch.offsets[:-1][answered]] = (own_prompt_starts + own_prompt_lengths - 1)[answered]
        places = (batch.mask & (predictors // width == rank)).nonzero()[:, 0]
        self.predictors = to_device(predictors[places] - mine.start, device)  # positions that the head runs on
        self.labels = to_device(batch.response_ids[places].long(), device)
        self.places = to_device(places, device)  # where their results belong among the batch's tokens
        self.num_response_tokens = batch.num_tokens
        self.group = group
