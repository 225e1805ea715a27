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
        self._in_flight: dict[Group, InFlight] = {}  # oldest first
        self._unscored: list[Group] = []  # those of them whose responses have all ended
        self._ready = 0  # how many of them are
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
            timed.report(min(self._ready, size), size)
            return self._ready >= size and self._choose(lambda entry: entry.is_ready) is not None

        waiting_since = time.monotonic()
        self._service.wait_until(has_a_batch, timed)
        self._last_batch = self._choose(lambda entry: entry.is_ready) or []
        for entry in self._last_batch:
            del self._in_flight[entry.group]
        self._ready -= size
        self._next_step = step + 1

        groups = [entry.group for entry in self._last_batch]
        metrics = self._filter.end_batch() | staleness_metrics(groups, step) | self._idle_shares(waiting_since)
        assert self._cursor is not None
        oldest = next(iter(self._in_flight.values()), None)
        return TrainingGroups(groups, oldest.position if oldest else self._cursor, metrics)

    def stored(self, progress: Progress) -> bytes:
        """All that is in flight at `progress`, for a checkpoint."""
        assert self._cursor is not None
        entries = list(self._in_flight.values())
        if progress.step < self._next_step - 1:  # the step that took the last batch was dropped
            entries = sorted(self._last_batch + entries, key=lambda entry: entry.position)
        groups = [
            StoredGroup(entry.group.id, entry.position, entry.start_version, [r.drawn for r in entry.group.responses])
            for entry in entries
        ]
        return StoredQueue(self._cursor, groups, self._response_settings()).to_bytes()

    def _begin(self, progress: Progress) -> None:
        self._cursor = progress.position
        self._service.refill = self._refill
        self._service.on_ended = self._note_ended
        if progress.queue:
            self._restore(StoredQueue.from_bytes(progress.queue))

    def _restore(self, queue: StoredQueue) -> None:
        """Finished responses are scored again. Under other settings, the stored prompts start afresh."""
        self._cursor = queue.cursor
        keeps_responses = queue.response_settings == self._response_settings()
        for stored in queue.groups:
            group = self._new_group(stored.id)
            if keeps_responses:
                for response, drawn in zip(group.responses, stored.responses, strict=True):
                    response.drawn = drawn
            self._start(InFlight(group, stored.position, stored.start_version))

    def _start(self, entry: InFlight) -> None:
        self._in_flight[entry.group] = entry
        self._service.submit([entry.group])

    def _note_ended(self, group: Group) -> None:
        if group in self._in_flight:  # it may be one of a validation
            self._unscored.append(group)

    def _refill(self) -> None:
        """Sort out the groups that have their scores, and start as many new ones as the bound allows."""
        self._score_a_batch()
        self._apply_filter()
        version = self._service.version
        assert version is not None
        for _ in range(self._bound.room(len(self._in_flight), version, self._next_step)):
            self._start(self._next_row(version))

    def _choose(self, is_ready: Callable[[InFlight], bool]) -> list[InFlight] | None:
        entries = list(self._in_flight.values())
        places = self._bound.choose(
            [entry.start_version for entry in entries], list(map(is_ready, entries)), self._next_step
        )
        return None if places is None else [entries[place] for place in places]

    def _score_a_batch(self) -> None:
        """A reward that takes whole batches is called once the ended groups could complete the next step's."""
        if not any(group.awaits_batch for group in self._unscored):
            return
        if self._choose(lambda entry: entry.group.has_ended and not entry.group.awaits_batch):
            return
        if self._choose(lambda entry: entry.group.has_ended) or not self._service.is_generating:
            self._service.score_batch(self._unscored)

    def _apply_filter(self) -> None:
        for group in [group for group in self._unscored if self._service.samples_of(group)]:
            self._unscored.remove(group)
            if self._filter.keeps(group):
                self._in_flight[group].is_ready = True
                self._ready += 1
            else:
                del self._in_flight[group]
            self._filter.count(group, self._ready, self._next_step)

    def _next_row(self, version: int) -> InFlight:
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
