"""What a step's samples say, under verl's metric names."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from verl_like.agents.episode import Call, Episode, sequences_in
from verl_like.algorithms.episodes import EPISODES, episode_sums, first_sequences
from verl_like.algorithms.estimator_kinds import Estimate
from verl_like.algorithms.moments import Moments
from verl_like.algorithms.returns import total_rewards
from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.sampling.samples import Sample, sequences_of

PER_RESPONSE_TOKEN = ("gen",)
PER_TOKEN = ("ref", "values", "adv", "update_critic", "update_actor")


def of_step(config: Config, samples: Sequence[Sample], batch: Batch) -> dict[str, float]:
    """An episode counts once, however many sequences it has."""
    counted = episode_sums(batch, batch.policy_lengths) > 0
    scores = batch.scores[first_sequences(batch)]
    rewards = episode_sums(batch, total_rewards(batch))
    metrics = _statistics("critic/score", Moments([scores[counted]]))
    metrics |= _statistics("critic/rewards", Moments([rewards[counted]]))
    metrics |= _of_lengths(config, samples, batch)
    if config.actor.use_kl_loss:
        metrics["actor/kl_coef"] = config.actor.kl_loss_coef
    metrics |= _of_reward_extras(samples)
    metrics |= failures("reward", samples)
    metrics |= of_episodes(samples)
    return metrics


def of_estimate(estimate: Estimate) -> dict[str, float]:
    metrics = _statistics("critic/advantages", estimate.advantages)
    metrics |= _statistics("critic/returns", estimate.returns)
    if estimate.values.count > 1:
        unexplained = estimate.value_errors.variance() / (estimate.returns.variance() + 1e-5)
        metrics |= _statistics("critic/values", estimate.values)
        metrics["critic/vf_explained_var"] = 1 - unexplained
    return metrics


def _of_lengths(config: Config, samples: Sequence[Sample], batch: Batch) -> dict[str, float]:
    shared_prompt_lengths = batch.prompt_lengths[batch.groups]
    prompt_lengths = shared_prompt_lengths
    lengths = batch.lengths
    if EPISODES in batch:  # there, most of a sequence's prompt may lie among the batch's response tokens
        episodes = [sequences_in(sample.completion) for sample in samples]
        prompt_lengths = torch.tensor([len(sample.prompt_ids) for sample in sequences_of(samples)])
        prompt_lengths = prompt_lengths[first_sequences(batch)]
        lengths = torch.tensor([sum(len(sequence.token_ids) for sequence in episode) for episode in episodes])
    clipped = torch.tensor([sample.completion.finish_reason == "length" for sample in samples])
    aborted = lengths == 0
    return {
        **_length_statistics("response_length", lengths, clipped),
        **_length_statistics("response_length_non_aborted", lengths[~aborted], clipped[~aborted]),
        **_length_statistics("prompt_length", prompt_lengths, prompt_lengths == config.data.max_prompt_length),
        "response/aborted_ratio": float(aborted.double().mean()),
        "perf/total_num_tokens": batch.num_tokens + int(shared_prompt_lengths.sum()),
        "perf/response_tokens": int(lengths.sum()),
    }


def _of_reward_extras(samples: Sequence[Sample]) -> dict[str, float]:
    extras = defaultdict(list)
    for sample in samples:
        for name, value in numeric(sample.outcome.extras).items():
            extras[name].append(value)
    return {f"reward/{name}/mean": fmean(values) for name, values in extras.items()}


def of_episodes(samples: Sequence[Sample]) -> dict[str, float]:
    episodes = [sample.completion for sample in samples if isinstance(sample.completion, Episode)]
    if not episodes:
        return {}
    metrics = _statistics("num_turns", _moments_of([episode.num_turns for episode in episodes]))
    metrics |= _statistics("num_sequences", _moments_of([len(sequences_in(episode)) for episode in episodes]))
    metrics |= _statistics("tool_call_counts", _moments_of([_count_tool_calls(episode) for episode in episodes]))

    calls_by_name = defaultdict(list)
    for episode in episodes:
        for call in episode.calls:
            calls_by_name[call.name].append(call)
    reached_no_tool = Counter(call.result for call in calls_by_name.pop("", []))
    metrics["tools/malformed_calls"] = reached_no_tool["mistake"]
    metrics["tools/dropped_calls"] = reached_no_tool["dropped"]
    for name, calls in calls_by_name.items():
        metrics |= _of_calls(f"tools/{name}", calls)
    return metrics


def _count_tool_calls(episode: Episode) -> int:
    return sum(1 for call in episode.calls if call.name and not call.of_interaction)


def _of_calls(prefix: str, calls: list[Call]) -> dict[str, float]:
    results = Counter(call.result for call in calls)
    return {
        f"{prefix}/calls": len(calls),
        f"{prefix}/errors": results["error"],
        f"{prefix}/timeouts": results["timeout"],
        f"{prefix}/mistakes": results["mistake"],
        **_statistics(f"{prefix}/latency_s", _moments_of([call.seconds for call in calls])),
    }


def of_speed(metrics: Mapping[str, float], ranks: int) -> dict[str, float]:
    seconds = metrics["timing_s/step"]
    speed = {"perf/time_per_step": seconds}
    if "perf/total_num_tokens" not in metrics:  # a user's own step need not count them
        return speed
    all_tokens = metrics["perf/total_num_tokens"]
    speed["perf/throughput"] = all_tokens / seconds / ranks
    for phase in (*PER_RESPONSE_TOKEN, *PER_TOKEN):
        if f"timing_s/{phase}" in metrics:
            tokens = metrics["perf/response_tokens"] if phase in PER_RESPONSE_TOKEN else all_tokens
            speed[f"timing_per_token_ms/{phase}"] = 1000 * metrics[f"timing_s/{phase}"] / max(tokens, 1)
    return speed


def failures(prefix: str, samples: Sequence[Sample]) -> dict[str, float]:
    counts: Counter[str | None] = Counter(sample.outcome.failure for sample in samples)
    return {f"{prefix}/{kind}_count": counts[kind] for kind in ("timeout", "error", "invalid", "outage")}


def numeric(extras: Mapping[str, Any]) -> dict[str, float]:
    """The entries that can be averaged."""
    return {
        name: float(value) for name, value in extras.items() if isinstance(value, int | float) and math.isfinite(value)
    }


def _moments_of(numbers: Sequence[float]) -> Moments:
    return Moments([torch.tensor(numbers, dtype=torch.float64)])


def _statistics(prefix: str, moments: Moments) -> dict[str, float]:
    if not moments.count:
        return {}
    return {f"{prefix}/mean": moments.mean, f"{prefix}/max": moments.max, f"{prefix}/min": moments.min}


def _length_statistics(prefix: str, lengths: Tensor, clipped: Tensor) -> dict[str, float]:
    if not len(lengths):
        return {}
    return _statistics(prefix, Moments([lengths])) | {f"{prefix}/clip_ratio": float(clipped.double().mean())}
