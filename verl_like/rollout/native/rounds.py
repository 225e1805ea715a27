"""A round of decoding steps: what the scheduler asks for, and what the device gives back."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from verl_like.rollout.engine import Request

ON_DEVICE = -1  # in place of a request's last token, once a round has drawn it


@dataclass(frozen=True)
class Round:
    """One row for each request. It holds copies, because the scheduler goes on while the round runs."""

    steps: int
    running: np.ndarray  # the numbers of the slots
    slots: np.ndarray
    table: np.ndarray
    requests: list[Request]
    penalised_ids: dict[int, np.ndarray]  # by row: all tokens so far of a request with a repetition penalty


class Draws:
    """A round's tokens and log-probs, on their way from the device."""

    def __init__(self, tokens: Tensor, log_probs: Tensor) -> None:
        self._tokens = tokens.to("cpu", non_blocking=True, copy=True)
        self._log_probs = log_probs.to("cpu", non_blocking=True, copy=True)
        self._arrival = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """[rows, steps] each. It waits for this round, and not for a later one."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tokens.numpy().T, self._log_probs.numpy().T
