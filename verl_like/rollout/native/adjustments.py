"""Min-p and the repetition penalty. They are plain torch, so a round that needs them runs without a CUDA graph."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Adjustments:
    min_p: Tensor  # [rows]
    penalty: Tensor  # [rows]
    seen: Tensor | None  # [rows, ids]: the tokens that each row has; None if no row has a penalty

    @classmethod
    def of(
        cls, slots: np.ndarray, penalised_ids: Mapping[int, np.ndarray], shape: tuple[int, int], device: torch.device
    ) -> "Adjustments | None":
        """None if no slot needs any. `shape` is that of the logits, whose rows after the slots are padding."""
        if not penalised_ids and not slots["min_p"].any():
            return None
        min_p = torch.zeros(shape[0])
        min_p[: len(slots)] = torch.from_numpy(slots["min_p"].copy())
        penalty = torch.ones(shape[0])
        penalty[: len(slots)] = torch.from_numpy(slots["repetition_penalty"].copy())
        seen = None
        if penalised_ids:
            rows = np.repeat(list(penalised_ids), [len(ids) for ids in penalised_ids.values()])
            ids = np.concatenate(list(penalised_ids.values()))
            seen = torch.zeros(shape, dtype=torch.bool, device=device)
            seen[torch.from_numpy(rows).to(device), torch.from_numpy(ids).to(device)] = True
        return cls(min_p.to(device), penalty.to(device), seen)

    def penalised(self, logits: Tensor) -> Tensor:
        """As in CTRL (Keskar et al., 2019), but a negative logit is multiplied, so that it falls as well."""
        if self.seen is None:
            return logits
        penalty = self.penalty[:, None]
        lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
        return torch.where(self.seen, lowered, logits)

    def floor(self, logits: Tensor) -> Tensor:
        """[rows]: the lowest logit that min-p keeps."""
        return logits.amax(1) + self.min_p.log()

    def note(self, tokens: Tensor) -> None:
        """Each row has drawn one more token."""
        if self.seen is not None:
            self.seen.scatter_(1, tokens[:, None], True)
