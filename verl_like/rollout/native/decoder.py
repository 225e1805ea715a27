"""Rounds of decoding steps that need nothing from the host. On a GPU, each step is one CUDA graph."""

import bisect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from verl_like.rollout.native.adjustments import Adjustments
from verl_like.rollout.native.bundles import Bundles
from verl_like.rollout.native.model import CachedModel
from verl_like.rollout.native.paged_attention import Decode
from verl_like.rollout.native.pages import FIRST_STATE
from verl_like.rollout.native.reports import Reports, Wanted
from verl_like.rollout.native.rounds import ON_DEVICE, Draws, Round
from verl_like.rollout.native.sampler import Sampler

ROW_COLUMNS = {
    "token": torch.int64,
    "length": torch.int64,
    "shift": torch.int64,
    "state": torch.int64,
    "seed": torch.int64,
    "top_k": torch.int64,
    "temperature": torch.float32,
    "top_p": torch.float32,
}


class Variant(NamedTuple):
    """What a graph is captured for."""

    rows: int
    most_k: int  # the largest top-k of any row
    uses_top_p: bool
    uses_bundles: bool
    wanted: Wanted


class Decoder:
    """All state lies in fixed buffers, with the running requests in the first rows."""

    def __init__(
        self, model: CachedModel, table_shape: tuple[int, ...], round_steps: int, graph_sizes: Sequence[int]
    ) -> None:
        """Without `graph_sizes`, steps run eagerly."""
        self._model = model
        self._graph_sizes = graph_sizes
        self._device = model.caches[0].device
        self._sampler = Sampler(model.rule, compile=bool(graph_sizes))
        # One row more than is ever used: a compiled function tells a whole buffer from a part of it.
        rows = max([table_shape[0], *graph_sizes]) + 1
        zeros = partial(torch.zeros, device=self._device)
        self._rows = {name: zeros(rows, dtype=dtype) for name, dtype in ROW_COLUMNS.items()}
        self._table = zeros(rows, table_shape[1], dtype=torch.int32)
        self._bundles = Bundles(zeros(rows, 2, dtype=torch.int32), zeros(rows, dtype=torch.int32))
        self._step = zeros(1, dtype=torch.int64)
        self._tokens = zeros(round_steps, rows, dtype=torch.int64)
        self._log_probs = zeros(round_steps, rows)
        self._last_tokens = zeros(FIRST_STATE + rows, dtype=torch.int64)  # of each request, at its `state`
        self.reports = Reports(model.module, round_steps, rows)
        self._graphs: dict[Variant, torch.cuda.CUDAGraph] = {}
        self._rehearsed: set[Variant] = set()

    def start(self, work: Round) -> Draws:
        """Queue a round on the device, behind any that still runs."""
        slots = work.slots
        wanted = self.reports.wanted(work.requests)
        size = self._padded(len(slots))
        bundles = self._model.bundles_in(work.table)
        variant = Variant(size, int(slots["top_k"].max()), bool((slots["top_p"] < 1).any()), bool(bundles), wanted)
        adjustments = Adjustments.of(slots, work.penalised_ids, (size, self._model.rule.vocabulary), self._device)
        step = partial(self._one_step, variant, adjustments) if adjustments else self._stepper(variant)

        for name, column in self._rows.items():
            _fill(column[:size], slots[name])
        _fill(self._table[:size], work.table)
        if bundles:
            members, shared_pages = bundles
            _fill(self._bundles.members[:size], members)
            _fill(self._bundles.shared_pages[:size], shared_pages)
        tokens = self._rows["token"][: len(slots)]
        states = self._rows["state"][: len(slots)]
        torch.where(tokens == ON_DEVICE, self._last_tokens[states], tokens, out=tokens)
        self._step.zero_()
        for _ in range(work.steps):
            step()
        self._last_tokens.index_copy_(0, states, tokens)
        return Draws(self._tokens[: work.steps, : len(slots)], self._log_probs[: work.steps, : len(slots)])

    def forget_graphs(self) -> None:
        """They hold addresses, which change when memory is released."""
        self._graphs.clear()

    def _padded(self, count: int) -> int:
        if not self._graph_sizes:
            return count
        return self._graph_sizes[bisect.bisect_left(self._graph_sizes, count)]

    def _clear(self) -> None:
        """Every row becomes padding: an empty sequence in the scratch page."""
        for buffer in (*self._rows.values(), self._table, *self._bundles, self._step):
            buffer.zero_()

    def _one_step(self, variant: Variant, adjustments: Adjustments | None = None) -> None:
        size = variant.rows
        rows = {name: column[:size] for name, column in self._rows.items()}
        attend = Decode(self._table[:size], rows["length"])
        if variant.uses_bundles:
            attend.bundles = Bundles(self._bundles.members[: size // 2], self._bundles.shared_pages[:size])
        raw = self._model.next_logits(rows["token"], rows["shift"], rows["state"], attend)
        if adjustments:
            cut = self._sampler.adjusted_cut(raw, rows, variant.most_k, variant.uses_top_p, adjustments)
        else:
            cut = self._sampler.cut(raw, rows, variant.most_k, variant.uses_top_p)
        tokens, log_probs = self._sampler.draw(cut, rows)
        if adjustments:
            adjustments.note(tokens)
        kept = self._sampler.kept(cut, variant.wanted.kept_width) if variant.wanted.kept_width else None
        self.reports.note_step(variant.wanted, self._step, kept)
        self._tokens[:, :size].index_copy_(0, self._step, tokens[None])
        self._log_probs[:, :size].index_copy_(0, self._step, log_probs[None])
        rows["token"].copy_(tokens)
        rows["length"] += 1
        self._step += 1

    def _stepper(self, variant: Variant) -> Callable[[], None]:
        if not self._graph_sizes:
            return partial(self._one_step, variant)
        if variant not in self._rehearsed:
            self._rehearse(variant)
        if variant not in self._graphs:
            self._graphs[variant] = self._captured(variant)
        return self._graphs[variant].replay

    def _rehearse(self, variant: Variant) -> None:
        """One real step on padding, which compiles and tunes what a capture cannot."""
        self._clear()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            self._one_step(variant)
        torch.cuda.synchronize()
        self._rehearsed.add(variant)

    def _captured(self, variant: Variant) -> torch.cuda.CUDAGraph:
        """By hand, so that the round before goes on meanwhile. `torch.cuda.graph` would wait, and empty the cache."""
        graph = torch.cuda.CUDAGraph()
        pool = next((earlier.pool() for earlier in self._graphs.values()), None)
        with torch.cuda.stream(_capture_stream()):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            self._one_step(variant)
            graph.capture_end()
        return graph


def _fill(buffer: torch.Tensor, first_rows: np.ndarray) -> None:
    """The other rows become padding. It does not wait for the device."""
    on_host = torch.zeros(buffer.shape, dtype=buffer.dtype, pin_memory=buffer.is_cuda)
    on_host.numpy()[: len(first_rows)] = first_rows
    buffer.copy_(on_host, non_blocking=True)


@cache
def _capture_stream() -> torch.cuda.Stream:
    """One for all graphs, because memory is reused only within a stream."""
    return torch.cuda.Stream()
