"""The native engine: admit, prefill, decode a round, look at what ended."""

from collections import deque
from collections.abc import Collection, Sequence

import torch

from verl_like.models.source import ModelSource
from verl_like.models.weights import Weights
from verl_like.parallel.offload import Offload
from verl_like.planning.memory import PAGE_TOKENS
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.buckets import batch_sizes
from verl_like.rollout.engine import Completion, Request
from verl_like.rollout.native.decoder import Decoder
from verl_like.rollout.native.model import CachedModel
from verl_like.rollout.native.rounds import Draws, Round
from verl_like.rollout.native.scheduler import Scheduler
from verl_like.rollout.stop_strings import StopStrings

# Steps between two looks at which rows have ended. On a GPU, the host looks at one round while the next one runs.
ROUND_STEPS = {"cuda": 8, "cpu": 1}


class NativeEngine:
    @torch.no_grad()
    def __init__(
        self,
        device: torch.device,
        source: ModelSource,
        plan: EnginePlan,
        vocabulary: int,
        stop_ids: Sequence[int],
        graph_sizes: Sequence[int] | None = None,
        round_steps: int | None = None,
    ) -> None:
        page_tokens = PAGE_TOKENS[device.type]
        round_steps = round_steps or ROUND_STEPS[device.type]
        self.scheduler = Scheduler(plan, page_tokens, round_steps, stop_ids, StopStrings(source))
        self._model = CachedModel(source, plan, vocabulary, device, self.scheduler.page_count, page_tokens)
        self._decoder = Decoder(self._model, self.scheduler.table.shape, round_steps, _graph_sizes(plan, graph_sizes))
        self._reports = self._decoder.reports
        self._works_ahead = round_steps > 1
        self._unread: deque[tuple[Round, Draws]] = deque()
        self._weights = Offload(keep=False)
        self._cache = Offload(keep=False)
        self._loaded = False
        if plan.sleep:
            self.sleep()

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def waiting(self) -> list[int]:
        return self.scheduler.waiting()

    def add(self, requests: Sequence[Request]) -> None:
        if self._cache.in_use or not self._loaded:
            raise RuntimeError("The engine has no weights or is asleep.")
        self.scheduler.add(requests)
        self._reports.add(requests)

    def abort(self, ids: Collection[int]) -> None:
        self.scheduler.abort(ids)
        self._reports.abort(ids)

    def pause(self) -> list[Completion]:
        return self._reports.added_to(self.scheduler.pause())

    @torch.no_grad()
    def step(self) -> list[Completion]:
        self._prefill()
        work = self.scheduler.next_round()
        if work:
            self._unread.append((work, self._decoder.start(work)))
        left_running = 1 if work and self._can_wait(work) else 0
        completions = []
        while len(self._unread) > left_running:
            completions += self._record(*self._unread.popleft())
        return completions

    def _prefill(self) -> None:
        scheduler = self.scheduler
        while True:
            admission = scheduler.admit()
            self._model.prefill(admission)
            self._reports.note_prefill(admission)
            for slot, prefix in admission.slots_with_images.items():
                scheduler.slots["shift"][slot] = prefix.shift
            if not admission.prefills:
                break

    def _can_wait(self, work: Round) -> bool:
        """Whether the next round can start before this one is read. It would overwrite what a report needs."""
        return self._works_ahead and not work.penalised_ids and not any(self._reports.wanted(work.requests))

    def _record(self, work: Round, draws: Draws) -> list[Completion]:
        token_ids, log_probs = draws.read()
        self._reports.note_round(self._reports.wanted(work.requests), work.requests, token_ids)
        return self._reports.added_to(self.scheduler.record(work, token_ids, log_probs))

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        if self.busy:
            raise RuntimeError("Weights cannot change while requests run.")
        self._weights.restore()
        self._model.load(weights)
        self._loaded = True

    def sleep(self) -> None:
        self._decoder.forget_graphs()
        self._weights.move_out(self._model.parameters.values())
        self._cache.move_out(self._model.caches)
        self._loaded = False

    def wake(self) -> None:
        if self._cache.in_use:
            self._cache.restore()
            for cache in self._model.caches:  # a NaN that is left in memory would survive a weight of 0
                cache.zero_()


def _graph_sizes(plan: EnginePlan, wanted: Sequence[int] | None) -> list[int]:
    if not plan.graphs:
        return []
    sizes = [*(wanted or batch_sizes(plan.max_requests)), plan.max_requests]
    return sorted({max(2, size) for size in sizes})  # a size of 1 would be compiled separately
