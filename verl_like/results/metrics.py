"""What a step's samples say, under verl's metric names."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from verl_like.agents.episode import Episode
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.sampling.samples import Sample

PER_RESPONSE_TOKEN = ("gen",)
PER_TOKEN = ("ref", "values", "adv", "update_critic", "update_actor")


def of_step(config: Config, samples: Sequence[Sample], batch: Batch) -> dict[str, float]:
    counted, prompt_lengths = batch.policy_lengths > 0, batch.prompt_lengths[batch.groups]
    cut = torch.tensor([sample.completion.finish_reason == "length" for sample in samples])
    found = {
        **_spread("critic/score", batch.scores[counted]),
        **_spread("critic/rewards", batch.sum_per_sample(batch.rewards)[counted]),
        **_spread("critic/advantages", batch.advantages[batch.mask]),
        **_spread("critic/returns", batch.returns[batch.mask]),
        **_spread("response_length", batch.lengths, cut),
        **_spread("response_length_non_aborted", batch.lengths[batch.lengths > 0], cut[batch.lengths > 0]),
        **_spread("prompt_length", prompt_lengths, prompt_lengths == config.data.max_prompt_length),
        "response/aborted_ratio": float((batch.lengths == 0).double().mean()),
        "perf/total_num_tokens": batch.num_tokens + int(prompt_lengths.sum()),
        "perf/response_tokens": batch.num_tokens,
    }
    if "values" in batch and batch.mask.sum() > 1:
        values, returns = batch.values[batch.mask], batch.returns[batch.mask]
        found |= _spread("critic/values", values)
        found["critic/vf_explained_var"] = float(1 - (returns - values).var() / (returns.var() + 1e-5))
    if config.actor.use_kl_loss:
        found["actor/kl_coef"] = config.actor.kl_loss_coef
    extras = defaultdict(list)
    for sample in samples:
        for name, value in numeric(sample.outcome.extras).items():
            extras[name].append(value)
    found |= {f"reward/{name}/mean": fmean(values) for name, values in extras.items()}
    return found | failures("reward", samples) | of_episodes(samples)


def of_episodes(samples: Sequence[Sample]) -> dict[str, float]:
    episodes = [sample.completion for sample in samples if isinstance(sample.completion, Episode)]
    calls = [call for episode in episodes for call in episode.calls]
    used = [sum(bool(call.name) and not call.of_interaction for call in episode.calls) for episode in episodes]
    found = _spread("num_turns", torch.tensor([episode.num_turns for episode in episodes]))
    found |= _spread("tool_call_counts", torch.tensor(used))
    if episodes:
        unnamed = Counter(call.result for call in calls if not call.name)
        found |= {"tools/malformed_calls": unnamed["mistake"], "tools/dropped_calls": unnamed["dropped"]}
    for name in dict.fromkeys(call.name for call in calls if call.name):
        own = [call for call in calls if call.name == name]
        results: Counter[str] = Counter(call.result for call in own)
        found[f"tools/{name}/calls"] = len(own)
        found |= {f"tools/{name}/{result}s": results[result] for result in ("error", "timeout", "mistake")}
        found |= _spread(f"tools/{name}/latency_s", torch.tensor([call.seconds for call in own]))
    return found


def of_speed(metrics: Mapping[str, float], ranks: int) -> dict[str, float]:
    seconds, tokens = metrics["timing_s/step"], metrics.get("perf/total_num_tokens")
    if tokens is None:  # a user's own step need not count them
        return {"perf/time_per_step": seconds}
    found = {"perf/time_per_step": seconds, "perf/throughput": tokens / seconds / ranks}
    for phase in (*PER_RESPONSE_TOKEN, *PER_TOKEN):
        if f"timing_s/{phase}" in metrics:
            count = metrics["perf/response_tokens"] if phase in PER_RESPONSE_TOKEN else tokens
            found[f"timing_per_token_ms/{phase}"] = 1000 * metrics[f"timing_s/{phase}"] / max(count, 1)
    return found


def failures(prefix: str, samples: Sequence[Sample]) -> dict[str, float]:
    counts: Counter[str | None] = Counter(sample.outcome.failure for sample in samples)
    return {f"{prefix}/{kind}_count": counts[kind] for kind in ("timeout", "error", "invalid")}


def numeric(extras: Mapping[str, Any]) -> dict[str, float]:
    """The entries that can be averaged."""
    return {
        name: float(value) for name, value in extras.items() if isinstance(value, int | float) and math.isfinite(value)
    }


def _spread(name: str, values: Tensor, clipped: Tensor | None = None) -> dict[str, float]:
    if not len(values):
        return {}
    found = {"mean": values.double().mean(), "max": values.max(), "min": values.min()}
    if clipped is not None:
        found["clip_ratio"] = clipped.double().mean()
    return {f"{name}/{statistic}": float(value) for statistic, value in found.items()}
