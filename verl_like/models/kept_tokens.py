"""Log-probs under truncated sampling: the softmax covers only the ids that the engine kept for each token."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from verl_like.batch import Batch
from verl_like.extras import KEPT_IDS, kept_offsets
from verl_like.models.attention import to_device
from verl_like.models.heads import NEVER, LogitRule
from verl_like.models.packing import Packed


@dataclass(frozen=True)
class KeptLogProbs:
    """A readout that takes the place of the head's log-probs. The entropy remains that of the whole vocabulary."""

    ids: Tensor  # [labels, width]: the label comes first, and also fills the unused places
    counts: Tensor  # [labels]: 0 stands for the whole vocabulary
    all_known: bool
    names = ("log_probs",)

    def __call__(self, raw: Tensor, rows: slice, rule: LogitRule, temperature: float) -> Tensor:
        counts = self.counts[rows]
        logits = rule.capped(raw.gather(1, self.ids[rows])) / temperature
        unused = torch.arange(logits.shape[1], device=raw.device) >= counts[:, None]
        totals = logits.masked_fill(unused, NEVER).logsumexp(1)
        if not self.all_known:
            totals = torch.where(counts > 0, totals, rule.logits(raw, temperature).logsumexp(1))
        return (logits[:, 0] - totals)[:, None]


def kept_log_probs(batch: Batch, packed: Packed) -> KeptLogProbs | None:
    if KEPT_IDS not in batch.extras:
        return None
    device = packed.labels.device
    kept_ids = np.concatenate(batch.extras[KEPT_IDS].of_responses)
    offsets = torch.from_numpy(kept_offsets(kept_ids))
    all_counts = offsets.diff() - 1
    places = torch.arange(max(int(all_counts.max()), 1), device=device)

    starts = to_device(offsets, device)[packed.places]
    counts = to_device(all_counts, device)[packed.places]
    entries = (starts[:, None] + places).clamp(max=len(kept_ids) - 1)
    ids = to_device(torch.from_numpy(kept_ids), device)[entries].long()
    ids = torch.where(places < counts[:, None], ids, packed.labels[:, None])
    return KeptLogProbs(ids, counts, all_known=bool(all_counts[batch.mask].all()))
