"""The metrics of asynchronous training: how old a batch's tokens are, and how long each pool idled."""

from collections.abc import Sequence
from statistics import fmean

from verl_like.sampling.groups import Group
from verl_like.sampling.service import RolloutService

PREFIX = "training/off_policy"


def staleness_metrics(groups: Sequence[Group], step: int) -> dict[str, float]:
    """A token's staleness is the number of steps that changed the weights after it was drawn."""
    responses = [sample.versions for group in groups for sample in group.samples or () if sample.versions]
    if not responses:
        return {}
    fresh = step - 1
    newest = [max(span.version for span in spans) for spans in responses]
    oldest = [min(span.version for span in spans) for spans in responses]
    per_response = {
        "trajectory_staleness": [fresh - version for version in newest],
        "trajectory_staleness_worst": [fresh - version for version in oldest],
        "trajectory_spans": [last - first + 1 for first, last in zip(oldest, newest, strict=True)],
    }
    metrics: dict[str, float] = {}
    for name, values in per_response.items():
        metrics[f"{PREFIX}/{name}/mean"] = fmean(values)
        metrics[f"{PREFIX}/{name}/max"] = max(values)
        metrics[f"{PREFIX}/{name}/min"] = min(values)

    all_spans = [span for spans in responses for span in spans]
    tokens = sum(span.tokens for span in all_spans)
    metrics[f"{PREFIX}/token_staleness"] = sum((fresh - span.version) * span.tokens for span in all_spans) / tokens
    metrics[f"{PREFIX}/carried_token_share"] = sum(span.tokens for span in all_spans if span.version < fresh) / tokens
    return metrics


def idle_shares(service: RolloutService, seconds: float, waiting_seconds: float) -> dict[str, float]:
    """Over the `seconds` since the last batch, of which the trainer spent `waiting_seconds` waiting for this one."""
    engine_seconds = service.take_busy_seconds() / service.engines.count
    if service.engines.shares_devices:  # they idle only while they are the engines' turn
        return {f"{PREFIX}/idle_share/rollout": max(0.0, waiting_seconds - engine_seconds) / seconds}
    return {
        f"{PREFIX}/idle_share/rollout": max(0.0, 1 - engine_seconds / seconds),
        f"{PREFIX}/idle_share/trainer": waiting_seconds / seconds,
    }
