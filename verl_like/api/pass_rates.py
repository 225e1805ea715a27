"""pass@k, from the scored responses of a dump."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from verl_like.errors import printable

BOOTSTRAP_DRAWS = 2000


@dataclass(frozen=True)
class Estimate:
    """With its 95% interval, from resampling the prompts."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Evaluation:
    pass_at: dict[str, dict[int, Estimate]]  # by data source, and by k
    prompts: dict[str, int]  # by data source
    responses: list[dict[str, Any]] = field(repr=False)  # the rows of the dump
    metrics: dict[str, float] = field(repr=False)  # those of a validation; empty for a dump

    @classmethod
    def of(cls, responses: list[dict[str, Any]], solved_from: float, metrics: dict[str, float]) -> "Evaluation":
        """A response without a score counts as wrong."""
        solved: dict[str, dict[Any, list[bool]]] = defaultdict(lambda: defaultdict(list))
        for row in responses:
            value = row.get("acc", row.get("score"))
            source = str(row.get("data_source", "default"))
            solved[source][row["group"]].append(value is not None and value >= solved_from)
        estimates = {source: _estimates(list(by_prompt.values())) for source, by_prompt in solved.items()}
        prompts = {source: len(by_prompt) for source, by_prompt in solved.items()}
        return cls(estimates, prompts, responses, metrics)

    def __str__(self) -> str:
        lines = []
        for source, by_k in self.pass_at.items():
            lines.append(f"{printable(source)}: {self.prompts[source]} prompts, {max(by_k)} responses each")
            for k, estimate in by_k.items():
                lines.append(f"  pass@{k}: {estimate.value:.4f} (95%: {estimate.low:.4f} to {estimate.high:.4f})")
        return "\n".join(lines)


def pass_at(k: int, samples: int, solved: int) -> float:
    """The unbiased estimate (Chen et al., 2021)."""
    return 1 - math.comb(samples - solved, k) / math.comb(samples, k)


def _estimates(groups: list[list[bool]]) -> dict[int, Estimate]:
    """For each power of two up to the size of the smallest group, and for that size."""
    largest_k = min(map(len, groups))
    powers_of_two = {2**power for power in range(largest_k.bit_length())}
    draws = np.random.default_rng(0).integers(len(groups), size=(BOOTSTRAP_DRAWS, len(groups)))
    estimates = {}
    for k in sorted(powers_of_two | {largest_k}):
        rates = np.array([pass_at(k, len(group), sum(group)) for group in groups])
        low, high = np.quantile(rates[draws].mean(1), [0.025, 0.975])
        estimates[k] = Estimate(float(rates.mean()), float(low), float(high))
    return estimates
