"""A GPU's peak memory. torch goes on counting what a sleeping vLLM has handed back, so that is taken off."""

import torch


class MemoryPeaks:
    def __init__(self) -> None:
        self._handed_back = 0
        self._allocated = 0
        self._reserved = 0

    def note_handed_back(self, total: int) -> None:
        """From now on, so many of the bytes that torch counts are not on the device."""
        self._absorb()
        self._handed_back = total

    def take(self) -> tuple[int, int]:
        """The most bytes that were allocated, and reserved, since the last call."""
        self._absorb()
        peaks = self._allocated, self._reserved
        self._allocated = 0
        self._reserved = 0
        return peaks

    def _absorb(self) -> None:
        self._allocated = max(self._allocated, torch.cuda.max_memory_allocated() - self._handed_back)
        self._reserved = max(self._reserved, torch.cuda.max_memory_reserved() - self._handed_back)
        torch.cuda.reset_peak_memory_stats()
