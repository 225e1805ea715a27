"""Synchronous training: a step's batch is the next groups of the data, all drawn by the present weights."""

import itertools
import logging
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from verl_like.checkpoints.progress import Progress
from verl_like.config import Config
from verl_like.data.order import Order, Position
from verl_like.data.prompts import Prompts
from verl_like.sampling.group_filter import GroupFilter
from verl_like.sampling.groups import Group, Purpose, TrainingGroups
from verl_like.sampling.sampler import Sampler, report_responses
from verl_like.tracking.timings import Timings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    group: Group
    end_of_round: Position


class SyncBatches:
    """Under a filter, the batch is the first groups in data order that survive. No timing can change that.

    The next step starts at the next round, so the surplus of the last one is thrown away.
    """

    def __init__(self, config: Config, sampler: Sampler, data: Prompts) -> None:
        self._config = config
        self._service = sampler.service
        self._maker = sampler.maker
        self._data = data
        self._filter = GroupFilter(config, len(data), sampler.service.scoring)

    def take(self, progress: Progress, timed: Timings) -> TrainingGroups:
        if progress.queue:
            log.warning(
                "The checkpoint is of an asynchronous run. Its unfinished responses start again, and so do any later "
                "prompts that it had already trained on."
            )
        step = progress.step + 1
        needed = self._config.data.train_batch_size
        candidates = self._candidates(step, progress.position)
        started: deque[Candidate] = deque()  # in data order, from the first that has no score yet
        kept: list[Candidate] = []
        counted = 0

        def is_complete() -> bool:
            nonlocal counted
            self._score_if_all_ended(started)
            while started and len(kept) < needed and self._service.samples_of(started[0].group):
                first = started.popleft()
                if self._filter.keeps(first.group):
                    kept.append(first)
                counted += 1
                self._filter.count(first.group, len(kept), step)
            if len(kept) == needed:
                self._service.cancel([candidate.group for candidate in started])
                started.clear()
                return True
            started.extend(self._start(candidates, self._shortfall(started, len(kept), counted)))
            report_responses([candidate.group for candidate in (*kept, *started)], timed)
            return False

        self._service.wait_until(is_complete, timed)
        self._filter.end_round(step)
        return TrainingGroups([candidate.group for candidate in kept], kept[-1].end_of_round, self._filter.end_batch())

    def stored(self, progress: Progress) -> None:
        """Nothing is in flight between two steps."""

    def _candidates(self, step: int, position: Position) -> Iterator[Candidate]:
        config = self._config
        order = Order(len(self._data), config.data.order_seed, config.data.shuffle)
        most_rounds = config.algorithm.filter_groups.max_num_gen_batches
        for round_number in range(most_rounds) if most_rounds > 0 else itertools.count():
            rows, position = order.take(position, config.prompts_per_round)
            for place, row in enumerate(rows):
                group_id = round_number * len(self._data) + row
                yield Candidate(self._maker.make(self._data[row], group_id, Purpose.TRAINING, step, place), position)

    def _score_if_all_ended(self, started: deque[Candidate]) -> None:
        if all(candidate.group.has_ended for candidate in started):
            self._service.score_batch(candidate.group for candidate in started)

    def _shortfall(self, started: deque[Candidate], kept: int, counted: int) -> int:
        """How many more groups to start. Groups that failed are replaced at once, by as many as the odds so far ask."""
        scored = [candidate.group for candidate in started if self._service.samples_of(candidate.group)]
        survivors = kept + sum(map(self._filter.keeps, scored))
        missing = self._config.data.train_batch_size - survivors
        unscored = len(started) - len(scored)
        if missing <= 0:
            return 0
        if not unscored:
            return self._config.prompts_per_round
        survival_rate = (survivors + 1) / (counted + len(scored) + 1)
        wanted = min(self._config.prompts_per_round, math.ceil(missing / survival_rate))
        return max(0, wanted - unscored)

    def _start(self, candidates: Iterator[Candidate], count: int) -> list[Candidate]:
        chosen = list(itertools.islice(candidates, count))
        groups = [candidate.group for candidate in chosen]
        rollout = self._config.rollout
        enough = math.ceil(len(groups) * rollout.n * (1 - rollout.over_sample_rate))
        self._service.submit(groups, enough if rollout.over_sample_rate else None)
        return chosen
