"""The routes and kept ids of the requests that ask for them. While none does, nothing here touches the device."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from verl_like.extras import compact_routes, kept_ids_between, kept_ids_of
from verl_like.models.routers import Tap, tap_routers
from verl_like.rollout.engine import Completion, Request
from verl_like.rollout.native.prefills import Admission, Prefix


class Wanted(NamedTuple):
    """What a round of decoding must note."""

    routes: bool = False
    kept_width: int = 0


@dataclass
class _Report:
    """Of one request, in parts. The last round's part may go on beyond the response's end."""

    request: Request
    routes: list[np.ndarray] = field(default_factory=list)
    kept_ids: list[np.ndarray] = field(default_factory=list)

    def added_to(self, completion: Completion) -> Completion:
        tokens = len(completion.token_ids)
        if not tokens:
            return completion
        if self.routes:
            routes = np.concatenate(self.routes)[: self.request.new_routes(tokens)]
            completion = replace(completion, routes=routes)
        if self.kept_ids:
            completion = replace(completion, kept_ids=kept_ids_between(np.concatenate(self.kept_ids), 0, tokens))
        return completion


class Reports:
    def __init__(self, model: Any, round_steps: int, most_rows: int) -> None:
        self._model = model
        self._shape = (round_steps, most_rows)
        self._reports: dict[int, _Report] = {}
        self._of_prefixes: WeakKeyDictionary[Prefix, np.ndarray] = WeakKeyDictionary()
        self._taps: dict[int, Tap] = {}
        self._kept: dict[int, Tensor] = {}  # by width; CUDA graphs hold their addresses

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request.sampling.reports_routes and not self._taps:
                self._taps = tap_routers(self._model)
            if request.sampling.reports_routes or request.sampling.kept_width:
                self._reports[request.id] = _Report(request)

    def abort(self, ids: Collection[int]) -> None:
        for id in ids:
            self._reports.pop(id, None)

    def note_prefill(self, admission: Admission) -> None:
        """A response that was paused or preempted keeps the routes that it has, and not those of its new prefill."""
        if not self._taps:
            return
        if admission.prefills:
            routes = compact_routes(self._last_routes().cpu().numpy())
            ends = np.cumsum([len(run.ids) for run in admission.prefills])
            for run, end in zip(admission.prefills, ends, strict=True):
                if run.start == 0:  # a prefix that runs again does not replace the pages that are in use
                    self._of_prefixes.setdefault(run.prefix, routes[end - len(run.ids) : end])
        for id, prefix in admission.prefixes.items():
            report = self._reports.get(id)
            starts_here = report and not report.routes and not len(report.request.drawn_ids)
            if report and starts_here and report.request.sampling.reports_routes and len(prefix.ids):
                report.routes.append(self._of_prefixes[prefix])

    def wanted(self, running: Collection[Request]) -> Wanted:
        if not self._reports:
            return Wanted()
        routes = any(request.sampling.reports_routes for request in running)
        return Wanted(routes, max(request.sampling.kept_width for request in running))

    def note_step(self, wanted: Wanted, step: Tensor, kept: Tensor | None) -> None:
        """On the device, as part of a decoding step. `kept` is [rows, width], and negative where unused."""
        if wanted.routes:
            routes = self._last_routes()
            self._routes[:, : len(routes)].index_copy_(0, step, routes[None])
        if kept is not None:
            if wanted.kept_width not in self._kept:
                self._kept[wanted.kept_width] = kept.new_zeros(*self._shape, kept.shape[1])
            self._kept[wanted.kept_width][:, : len(kept)].index_copy_(0, step, kept[None])

    def note_round(self, wanted: Wanted, running: Collection[Request], token_ids: np.ndarray) -> None:
        """`token_ids` is [requests, steps]."""
        rows, steps = token_ids.shape
        if wanted.routes:
            routes = compact_routes(self._routes[:steps, :rows].cpu().numpy())
            for row, request in enumerate(running):
                if request.sampling.reports_routes:
                    self._reports[request.id].routes.append(routes[:, row].copy())
        if wanted.kept_width:
            kept = self._kept[wanted.kept_width][:steps, :rows].cpu().numpy()
            for row, request in enumerate(running):
                width = request.sampling.kept_width
                if width:
                    self._reports[request.id].kept_ids.append(kept_ids_of(token_ids[row], kept[:, row, :width]))

    def added_to(self, completions: list[Completion]) -> list[Completion]:
        if not self._reports:
            return completions
        whole = []
        for completion in completions:
            report = self._reports.pop(completion.id, None)
            whole.append(report.added_to(completion) if report else completion)
        return whole

    @cached_property
    def _routes(self) -> Tensor:
        """[steps, rows, layers, k]"""
        like = self._last_routes()
        return like.new_zeros(*self._shape, *like.shape[1:])

    def _last_routes(self) -> Tensor:
        """[tokens, layers, k] of the last forward pass. A dense layer repeats the first routed one."""
        first = self._taps[min(self._taps)]
        layers = self._model.config.get_text_config().num_hidden_layers
        return torch.stack([self._taps.get(layer, first).used for layer in range(layers)], 1).to(torch.int16)
