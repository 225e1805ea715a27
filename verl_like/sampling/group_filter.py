"""DAPO's dynamic sampling (Yu et al., 2025): generate until enough groups have something to teach."""

import itertools
import logging
from collections.abc import Sequence
from functools import partial

from verl_like.config import Config
from verl_like.data.order import Order, Position
from verl_like.data.prompts import Prompts
from verl_like.errors import RunError
from verl_like.sampling.sampler import Sampler, Wanted
from verl_like.sampling.samples import Sample, groups_of
from verl_like.tracking.timings import Timings

log = logging.getLogger(__name__)

KEY = "algorithm.filter_groups"
HOPELESS_ROUNDS = 20  # without any surviving group, if they also covered every row


def training_samples(
    config: Config, sampler: Sampler, data: Prompts, position: Position, step: int, timed: Timings
) -> tuple[list[Sample], Position, dict[str, float]]:
    """A step's samples, and where in the data the next step goes on. The surplus of a round is thrown away."""
    order, settings = Order(len(data), config.data.order_seed, config.data.shuffle), config.algorithm.filter_groups
    needed, survives = config.data.train_batch_size, partial(_survives, settings.metric)
    if not settings.enable:
        rows, position = order.take(position, needed)
        return sampler.sample(data, rows, step, timed), position, {}

    kept: list[list[Sample]] = []
    seen = 0
    for number in itertools.count(1):
        rows, position = order.take(position, config.prompts_per_round)
        wanted = Wanted(needed - len(kept), survives)
        for group in groups_of(sampler.sample(data, rows, step, timed, round_number=number - 1, wanted=wanted)):
            if len(kept) < needed:
                seen += 1
                kept += [group] * survives(group)
        if len(kept) == needed:
            break
        progress = f"Step {step}: after {number} round(s), {len(kept)} of {needed} groups differ in {settings.metric}"
        if number == settings.max_num_gen_batches or (not kept and number >= HOPELESS_ROUNDS and seen >= len(data)):
            raise RunError(f"{progress}. The rows are too easy or too hard, or {KEY}.max_num_gen_batches is too low.")
        log.info("%s.", progress)
    metrics = {"train/num_gen_batches": number, "train/filtered_groups": seen - needed}
    return [sample for group in kept for sample in group], position, dict(metrics)


def _survives(metric: str, group: Sequence[Sample]) -> bool:
    values = []
    for sample in (sample for sample in group if sample.outcome.score is not None):
        known = dict.fromkeys(("score", "reward", "seq_reward", "seq_final_reward"), sample.outcome.score)
        known |= {} if metric not in sample.outcome.extras else {metric: sample.outcome.extras[metric]}
        if metric in known:
            values.append(known[metric])
        elif not sample.outcome.failure:
            raise RunError(f"{KEY}.metric={metric}, but the reward on {sample.attempt.origin} has no such entry.")
    return len(group) == 1 or any(value != values[0] for value in values)
