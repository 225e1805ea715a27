"""Asynchronous training: more groups are in flight than a step needs, and it takes the oldest that are ready."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from verl_like.checkpoints.progress import Progress
from verl_like.config import Config
from verl_like.data.order import Order, Position
from verl_like.data.prompts import Prompts
from verl_like.sampling.group_filter import GroupFilter
from verl_like.sampling.groups import Group, Purpose, TrainingGroups
from verl_like.sampling.off_policy import idle_shares, staleness_metrics
from verl_like.sampling.sampler import Sampler
from verl_like.sampling.staleness import StalenessBound
from verl_like.sampling.stored_queue import StoredGroup, StoredQueue
from verl_like.tracking.timings import Timings


@dataclass(eq=False)
class InFlight:
    group: Group
    position: Position  # in the data, just before its row
    start_version: int
    is_ready: bool = False  # it has its scores, and the filter keeps it


class AsyncBatches:
    """Every group that starts is trained on once, unless the filter rejects it."""

    def __init__(self, config: Config, sampler: Sampler, data: Prompts, bound: StalenessBound) -> None:
        self._config = config
        self._service = sampler.service
        self._maker = sampler.maker
        self._data = data
        self._bound = bound
        self._filter = GroupFilter(config, len(data), sampler.service.scoring)
        self._order = Order(len(data), config.data.order_seed, config.data.shuffle)
        self._cursor: Position | None = None  # before the next row to start; None until the first step
        self._in_flight: list[InFlight] = []  # oldest first
        self._last_batch: list[InFlight] = []  # a checkpoint needs it until its step is complete
        self._next_step = 0
        self._last_look = time.monotonic()

    def take(self, progress: Progress, timed: Timings) -> TrainingGroups:
        if self._cursor is None:
            self._begin(progress)
        step = progress.step + 1
        self._next_step = step
        self._last_batch = []
        size = self._bound.batch_size

        def has_a_batch() -> bool:
            self._refill()
            timed.report(min(size, sum(entry.is_ready for entry in self._in_flight)), size)
            return self._choose(lambda entry: entry.is_ready) is not None

        waiting_since = time.monotonic()
        self._service.wait_until(has_a_batch, timed)
        self._last_batch = self._choose(lambda entry: entry.is_ready) or []
        taken = set(self._last_batch)
        self._in_flight = [entry for entry in self._in_flight if entry not in taken]
        self._next_step = step + 1

        groups = [entry.group for entry in self._last_batch]
        metrics = self._filter.end_batch() | staleness_metrics(groups, step) | self._idle_shares(waiting_since)
        done_up_to = self._in_flight[0].position if self._in_flight else self._cursor
        return TrainingGroups(groups, done_up_to, metrics)

    def stored(self, progress: Progress) -> bytes:
        """All that is in flight at `progress`, for a checkpoint."""
        assert self._cursor is not None
        entries = self._in_flight
        if progress.step < self._next_step - 1:  # the step that took the last batch was dropped
            entries = sorted(self._last_batch + entries, key=lambda entry: entry.position)
        groups = [
            StoredGroup(entry.group.id, entry.position, entry.start_version, [r.drawn for r in entry.group.responses])
            for entry in entries
        ]
        return StoredQueue(self._cursor, groups, self._response_settings()).to_bytes()

    def _begin(self, progress: Progress) -> None:
        self._cursor = progress.position
        if progress.queue:
            self._restore(StoredQueue.from_bytes(progress.queue))
        self._service.refill = self._refill

    def _restore(self, queue: StoredQueue) -> None:
        """Finished responses are scored again. Under other settings, the stored prompts start afresh."""
        self._cursor = queue.cursor
        keeps_responses = queue.response_settings == self._response_settings()
        for stored in queue.groups:
            group = self._new_group(stored.id)
            if keeps_responses:
                for response, drawn in zip(group.responses, stored.responses, strict=True):
                    response.drawn = drawn
            self._in_flight.append(InFlight(group, stored.position, stored.start_version))
        self._service.submit([entry.group for entry in self._in_flight])

    def _refill(self) -> None:
        """Sort out the groups that have their scores, and start as many new ones as the bound allows."""
        self._score_a_batch()
        self._apply_filter()
        version = self._service.version
        assert version is not None
        count = self._bound.room(len(self._in_flight), version, self._next_step)
        started = [self._start_next_row(version) for _ in range(count)]
        self._in_flight += started
        self._service.submit([entry.group for entry in started])

    def _choose(self, is_ready: Callable[[InFlight], bool]) -> list[InFlight] | None:
        entries = self._in_flight
        places = self._bound.choose(
            [entry.start_version for entry in entries], list(map(is_ready, entries)), self._next_step
        )
        return None if places is None else [entries[place] for place in places]

    def _score_a_batch(self) -> None:
        """A reward that takes whole batches is called once the ended groups could complete the next step's."""
        ended = [entry.group for entry in self._in_flight if entry.group.has_ended]
        if not any(group.awaits_batch for group in ended):
            return
        if self._choose(lambda entry: entry.group.has_ended and not entry.group.awaits_batch):
            return
        if self._choose(lambda entry: entry.group.has_ended) or not self._service.is_generating:
            self._service.score_batch(ended)

    def _apply_filter(self) -> None:
        scored = [entry for entry in self._in_flight if not entry.is_ready and self._service.samples_of(entry.group)]
        ready = sum(entry.is_ready for entry in self._in_flight)
        for entry in scored:
            if self._filter.keeps(entry.group):
                entry.is_ready = True
                ready += 1
            else:
                self._in_flight.remove(entry)
            self._filter.count(entry.group, ready, self._next_step)

    def _start_next_row(self, version: int) -> InFlight:
        """As in synchronous training, the tail of an epoch that does not fill a round is dropped."""
        before = self._cursor
        assert before is not None
        rows = len(self._data)
        usable_rows = rows - rows % self._config.prompts_per_round
        start = Position(before.epoch + 1) if before.offset >= usable_rows else before
        (row,), self._cursor = self._order.take(start, 1)
        return InFlight(self._new_group(start.epoch * rows + row), before, version)

    def _new_group(self, group_id: int) -> Group:
        """Its draws follow from its epoch and row, and so not from the step in which it happens to start."""
        return self._maker.make(self._data[group_id % len(self._data)], group_id, Purpose.TRAINING, step=0)

    def _response_settings(self) -> list[int]:
        """Stored responses fit a run only if these are the same."""
        data = self._config.data
        rollout = self._config.rollout
        return [
            rollout.n,
            data.max_prompt_length,
            data.max_response_length,
            rollout.max_model_len or 0,
            rollout.runs_agents,
        ]

    def _idle_shares(self, waiting_since: float) -> dict[str, float]:
        now = time.monotonic()
        metrics = idle_shares(self._service, seconds=now - self._last_look, waiting_seconds=now - waiting_since)
        self._last_look = now
        return metrics
