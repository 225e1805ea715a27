"""Which checkpoints a run could go back to after it has diverged."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from verl_like.checkpoints.progress import Progress


def with_health_noted(progress: Progress, metrics: Mapping[str, float]) -> Progress:
    """`metrics` are those of the step that led to `progress`.

    A gradient of zero shows nothing: a ruined model's responses all score alike, and are left out of the update.
    """
    norms = [value for name, value in metrics.items() if name.endswith("/grad_norm")]
    skips = [value for name, value in metrics.items() if name.endswith("/skipped_updates")]
    skips += progress.skipped_updates.values()
    if norms and all(0 < norm < math.inf for norm in norms) and not any(skips):
        return replace(progress, last_healthy_step=progress.step)
    return progress


def last_proven(saved_steps: Collection[int], last_healthy_step: int) -> int | None:
    """A healthy gradient vouches for the weights before its update. That update may be the one that ruins them."""
    return max((step for step in saved_steps if step < last_healthy_step), default=None)


def never_pruned(saved_steps: Collection[int], last_healthy_step: int) -> set[int]:
    """The last checkpoint that is proven, and the one of the last healthy step itself."""
    candidates = (last_proven(saved_steps, last_healthy_step), last_healthy_step)
    return {step for step in saved_steps if step in candidates}
