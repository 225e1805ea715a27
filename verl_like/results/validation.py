"""Validation, under verl's metric names. Each statistic is taken per prompt, and then averaged over the prompts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from statistics import fmean

import numpy as np

from verl_like.config import Config
from verl_like.data.prompts import Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.results import dumps
from verl_like.results.metrics import failures, numeric, of_episodes
from verl_like.sampling.sampler import VALIDATION, Sampler
from verl_like.sampling.samples import Sample, groups_of
from verl_like.tracking.timings import Timings
from verl_like.tracking.trackers import Tracker

BOOTSTRAP_DRAWS = 1000


def validate(
    config: Config, sampler: Sampler, data: Prompts, tokenizer: Tokenizer, step: int, tracker: Tracker
) -> dict[str, float]:
    size, samples = config.data.val_batch_size or len(data), []
    for start in range(0, len(data), size):
        samples += sampler.sample(data, range(start, min(start + size, len(data))), step, Timings(), VALIDATION)
    dumps.write(config.trainer.validation_data_dir, step, samples, tokenizer)
    if shown := config.trainer.log_val_generations:
        picked = samples[:: max(1, len(samples) // shown)][:shown]
        texts = [(tokenizer.decode(s.prompt.ids.tolist()), s.attempt.solution_str, s.outcome.score) for s in picked]
        tracker.log_generations(step, texts)
    episodes = {f"val-aux/{name}": value for name, value in of_episodes(samples).items()}
    return summarise(samples, config.rollout.val_kwargs.n) | failures("val-aux", samples) | episodes


def summarise(samples: Sequence[Sample], n: int) -> dict[str, float]:
    """A variable counts over the samples that have it."""
    per_prompt: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for members in groups_of(samples):
        group = [sample for sample in members if sample.outcome.score is not None]
        variables = [numeric(sample.outcome.extras | {"reward": sample.outcome.score}) for sample in group]
        for name in dict.fromkeys(name for found in variables for name in found if name != "pred"):
            having = [index for index, found in enumerate(variables) if name in found]
            predictions = [group[index].outcome.extras.get("pred") for index in having]
            for statistic, value in _statistics([variables[index][name] for index in having], predictions, n):
                per_prompt[group[0].prompt.data_source, name, statistic].append(value)
    with_accuracy = {source for source, name, _ in per_prompt if name == "acc"}
    headline = (f"mean@{n}", f"best@{n}/", f"maj@{n}/")
    metrics = {}
    for (source, name, statistic), values in per_prompt.items():
        core = name == ("acc" if source in with_accuracy else "reward") and statistic.startswith(headline)
        metrics[f"val-{'core' if core else 'aux'}/{source}/{name}/{statistic}"] = fmean(values)
    return metrics


def _statistics(given: Sequence[float], predictions: Sequence[object], n: int) -> Iterator[tuple[str, float]]:
    values = np.array(given)
    yield f"mean@{n}", values.mean()
    if n == 1:
        return
    yield f"std@{n}", values.std()
    votes = np.unique([str(prediction) for prediction in predictions], return_inverse=True)[1]
    for k in (*(2**power for power in range(1, (n - 1).bit_length())), n):
        draws = _draws(len(values), k)
        picks = {"best": values[draws].max(1), "worst": values[draws].min(1)}
        if None not in predictions:  # a tie goes to the answer that was drawn first
            rows = np.arange(BOOTSTRAP_DRAWS)
            ballots = votes[draws] + len(values) * rows[:, None]
            picks["maj"] = values[draws[rows, np.bincount(ballots.ravel())[ballots].argmax(1)]]
        for name, picked in picks.items():
            yield f"{name}@{k}/mean", picked.mean()
            yield f"{name}@{k}/std", picked.std()


@cache
def _draws(count: int, k: int) -> np.ndarray:
    return np.random.default_rng(42).integers(count, size=(BOOTSTRAP_DRAWS, k))
