"""Statistics of many numbers that are seen a slice at a time."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class _Part(NamedTuple):
    size: int
    mean: float
    variance: float
    min: float
    max: float


class Moments:
    """In float64. For a single slice, each statistic is exactly torch's. A NaN among the numbers makes them all NaN."""

    def __init__(self, slices: Iterable[Tensor] = ()) -> None:
        self._parts: list[_Part] = []
        for numbers in slices:
            self.add(numbers)

    def add(self, numbers: Tensor) -> None:
        if not len(numbers):
            return
        numbers = numbers.double()
        variance = float(numbers.var()) if len(numbers) > 1 else 0.0
        low, high = numbers.aminmax()
        self._parts.append(_Part(len(numbers), float(numbers.mean()), variance, float(low), float(high)))

    def rescaled(self, origin: float, scale: float) -> "Moments":
        """Those of `(numbers - origin) * scale`. The scale must not be negative."""
        result = Moments()
        for part in self._parts:
            mean, low, high = ((number - origin) * scale for number in (part.mean, part.min, part.max))
            result._parts.append(_Part(part.size, mean, part.variance * scale * scale, low, high))
        return result

    @property
    def count(self) -> int:
        return sum(part.size for part in self._parts)

    @property
    def mean(self) -> float:
        count = self.count
        return sum(part.mean * (part.size / count) for part in self._parts)

    @property
    def min(self) -> float:
        return float(torch.tensor([part.min for part in self._parts], dtype=torch.float64).min())

    @property
    def max(self) -> float:
        return float(torch.tensor([part.max for part in self._parts], dtype=torch.float64).max())

    def variance(self, correction: int = 1) -> float:
        """The spread within the slices, plus that between them. `correction` is as in `torch.var`."""
        divisor = self.count - correction
        mean = self.mean
        within = sum(part.variance * ((part.size - 1) / divisor) for part in self._parts)
        between = sum((part.mean - mean) * (part.mean - mean) * (part.size / divisor) for part in self._parts)
        return within + between
