"""Validation, under verl's metric names. Each statistic is taken per prompt, and then averaged over the prompts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import NamedTuple

import numpy as np

from verl_like.config import Config
from verl_like.data.prompts import Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.results import dumps
from verl_like.results.metrics import failures, numeric, of_episodes
from verl_like.sampling.groups import Purpose
from verl_like.sampling.sampler import Sampler
from verl_like.sampling.samples import Sample, groups_of
from verl_like.tracking.timings import Timings
from verl_like.tracking.tracker import Generation, Tracker

BOOTSTRAP_DRAWS = 1000


class _Metric(NamedTuple):
    source: str
    variable: str
    statistic: str


class _Response(NamedTuple):
    value: float  # of one variable
    prediction: object  # the reward's `pred`, if it gives one


def validate(
    config: Config, sampler: Sampler, data: Prompts, tokenizer: Tokenizer, step: int, tracker: Tracker
) -> dict[str, float]:
    timed = Timings(lambda activity: tracker.show_activity(replace(activity, phase="testing")))
    rows_per_round = config.data.val_batch_size or len(data)
    samples = []
    for start in range(0, len(data), rows_per_round):
        rows = range(start, min(start + rows_per_round, len(data)))
        samples += sampler.sample(data, rows, step, timed, Purpose.VALIDATION)

    dumps.write(config.trainer.validation_data_dir, step, samples, tokenizer)
    if config.trainer.log_val_generations:
        tracker.log_generations(step, _generations(samples, config.trainer.log_val_generations, tokenizer))
    metrics = summarise(samples, config.rollout.val_kwargs.n)
    metrics |= failures("val-aux", samples)
    metrics |= {f"val-aux/{name}": value for name, value in of_episodes(samples).items()}
    return metrics


def _generations(samples: Sequence[Sample], count: int, tokenizer: Tokenizer) -> list[Generation]:
    """Evenly spread, so that they are of the same prompts in every validation."""
    stride = max(1, len(samples) // count)
    return [
        Generation(tokenizer.decode(sample.prompt.ids.tolist()), sample.attempt.solution_str, sample.outcome.score)
        for sample in samples[::stride][:count]
    ]


def summarise(samples: Sequence[Sample], n: int) -> dict[str, float]:
    """`n` is the number of responses to each prompt."""
    per_prompt: dict[_Metric, list[float]] = defaultdict(list)
    for group in groups_of(samples):
        for variable, responses in _by_variable(group).items():
            for statistic, value in _statistics(responses, n):
                per_prompt[_Metric(group[0].prompt.data_source, variable, statistic)].append(value)

    sources_with_accuracy = {metric.source for metric in per_prompt if metric.variable == "acc"}
    core_statistics = (f"mean@{n}", f"best@{n}/", f"maj@{n}/")
    metrics = {}
    for metric, values in per_prompt.items():
        core_variable = "acc" if metric.source in sources_with_accuracy else "reward"
        is_core = metric.variable == core_variable and metric.statistic.startswith(core_statistics)
        prefix = "val-core" if is_core else "val-aux"
        metrics[f"{prefix}/{metric.source}/{metric.variable}/{metric.statistic}"] = fmean(values)
    return metrics


def _by_variable(group: Sequence[Sample]) -> dict[str, list[_Response]]:
    """A variable is the reward or one of its extra numbers. It counts over the scored responses that have it."""
    responses = defaultdict(list)
    for sample in group:
        outcome = sample.outcome
        if outcome.score is None:
            continue
        for variable, value in numeric(outcome.extras | {"reward": outcome.score}).items():
            if variable != "pred":
                responses[variable].append(_Response(value, outcome.extras.get("pred")))
    return responses


def _statistics(responses: Sequence[_Response], n: int) -> Iterator[tuple[str, float]]:
    """The best, the worst and the majority of k responses are estimated by drawing k of them, again and again."""
    values = np.array([response.value for response in responses])
    predictions = [response.prediction for response in responses]
    yield f"mean@{n}", values.mean()
    if n == 1:
        return
    yield f"std@{n}", values.std()
    powers_of_two_below_n = [2**power for power in range(1, (n - 1).bit_length())]
    for k in [*powers_of_two_below_n, n]:
        draws = _draws(len(values), k)
        picks = {"best": values[draws].max(1), "worst": values[draws].min(1)}
        if None not in predictions:
            picks["maj"] = values[_winners(draws, predictions)]
        for name, picked in picks.items():
            yield f"{name}@{k}/mean", picked.mean()
            yield f"{name}@{k}/std", picked.std()


def _winners(draws: np.ndarray, predictions: Sequence[object]) -> np.ndarray:
    """For each row of `draws`, a response with the row's most frequent prediction. In a tie, the first drawn wins."""
    _, answer_of_response = np.unique([str(prediction) for prediction in predictions], return_inverse=True)
    rows = np.arange(len(draws))
    ballots = answer_of_response[draws] + len(predictions) * rows[:, None]  # so that one count keeps the rows apart
    votes = np.bincount(ballots.ravel())[ballots]
    return draws[rows, votes.argmax(1)]


@cache
def _draws(count: int, k: int) -> np.ndarray:
    return np.random.default_rng(42).integers(count, size=(BOOTSTRAP_DRAWS, k))
