"""Routing replay on a rank: a pass uses the experts that its batch names, and counts where the routers disagree."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from verl_like.batch import Batch, offsets_of
from verl_like.dispatch import Output
from verl_like.extras import NO_ROUTES, ROUTES, compact_routes
from verl_like.models.attention import to_device
from verl_like.models.packing import Packed, pack
from verl_like.models.routers import Tap, gate_rule, tap_routers
from verl_like.sharded.sharded_model import ShardedModel

UNKNOWN = -1
NUMBER = "number_in_pass"  # a sample column that counts from 1, so that it is 0 in a filler


class Replay:
    """A route is the set of experts that one layer chooses for one token. `mode` is that of `actor.router_replay`."""

    def __init__(self, model: ShardedModel, mode: str) -> None:
        self._mode = mode
        self._device = model.rank.device
        self._taps: dict[int, Tap] = {}
        self._recorded: list[np.ndarray] = []  # for each sample of the pass that is being recorded
        self._counts: list[Tensor] = []  # for each micro-batch of an update: given, differing unaided, and as used
        if mode != "disabled":
            self._taps = tap_routers(model.model, gate_rule(model.source.skeleton()))
            model.around_forward = self._around_forward

    def recorded(self, batch: Batch, infer: Callable[[Batch], Output]) -> Output:
        """Under R2, a pass that is given no routes returns its own: for each sample, from its prompt's start."""
        if self._mode != "R2" or ROUTES in batch.extras:
            return infer(batch)
        self._recorded = [NO_ROUTES] * len(batch)
        output = infer(batch.with_samples(**{NUMBER: torch.arange(1, len(batch) + 1)}))
        routes = self._recorded
        self._recorded = []
        return replace(output, extras={ROUTES: routes})

    def with_metrics(self, update: Output) -> Output:
        """The shares cover the routes that all ranks were given in this update."""
        if not self._taps:
            return update
        counts = sum(self._counts, torch.zeros(3, dtype=torch.int64, device=self._device))
        self._counts.clear()
        dist.all_reduce(counts)
        given, unaided, as_used = counts.tolist()
        metrics = {
            "routes/given": given,
            "routes/differ_unaided": unaided / max(given, 1),
            "routes/differ_as_used": as_used / max(given, 1),
        }
        return replace(update, shared=update.shared | metrics)

    @contextmanager
    def _around_forward(self, batch: Batch, packed: Packed) -> Iterator[None]:
        """The taps keep their routes until the next forward pass, because the backward pass may recompute layers."""
        given = self._given(batch, packed)
        for layer, tap in self._taps.items():
            tap.forced = None if given is None or self._mode == "measure" else given[:, layer].long()
        yield
        if given is not None and torch.is_grad_enabled():
            self._count(given[:, list(self._taps)])
        if NUMBER in batch and batch.samples[NUMBER].all():
            self._record(batch, packed)

    def _given(self, batch: Batch, packed: Packed) -> Tensor | None:
        """[positions of this rank, layers, k]"""
        extra = batch.extras.get(ROUTES)
        parts = [*extra.of_prompts, *extra.of_responses] if extra else []
        shape = next((part.shape[1:] for part in parts if len(part)), None)
        if shape is None:
            return None
        offsets = _token_offsets(batch)
        table = np.full((offsets[-1], *shape), UNKNOWN, np.int16)
        for start, part in zip(offsets, parts, strict=False):
            if len(part):
                table[start : start + len(part)] = part
        return to_device(torch.from_numpy(table[_token_numbers(batch, packed).numpy()]), self._device)

    def _count(self, given: Tensor) -> None:
        is_given = given[:, :, 0] != UNKNOWN
        given = given.sort().values

        def differing(by_layer: Sequence[Tensor]) -> Tensor:
            chosen = torch.stack([experts.to(given.dtype) for experts in by_layer], 1).sort().values
            return ((chosen != given).any(2) & is_given).sum()

        unaided = differing([tap.own for tap in self._taps.values()])
        as_used = differing([tap.used for tap in self._taps.values()])
        self._counts.append(torch.stack([is_given.sum(), unaided, as_used]))

    def _record(self, batch: Batch, packed: Packed) -> None:
        chosen = torch.stack([tap.used.int() for tap in self._taps.values()], 1)
        numbers = _token_numbers(batch, packed)
        if packed.group is not None:
            chosen = _of_all_ranks(chosen, packed.group)
            numbers = _of_all_ranks(numbers.to(self._device), packed.group)
        routes = compact_routes(chosen.cpu().numpy())
        offsets = _token_offsets(batch)
        table = np.zeros((offsets[-1], max(self._taps) + 1, routes.shape[2]), routes.dtype)
        table[numbers.cpu().numpy()[:, None], list(self._taps)] = routes

        parts = np.split(table, offsets[:-1])[1:]
        prompts = parts[: batch.num_groups]
        responses = parts[batch.num_groups :]
        for number, group, response in zip(batch.samples[NUMBER].tolist(), batch.groups, responses, strict=True):
            self._recorded[number - 1] = np.concatenate([prompts[group], response[:-1]])


def _token_offsets(batch: Batch) -> list[int]:
    """The number of each prompt's first token, then of each response's, and then the end. 0 is for padding."""
    return (offsets_of(torch.cat([batch.prompt_lengths, batch.lengths])) + 1).tolist()


def _token_numbers(batch: Batch, packed: Packed) -> Tensor:
    """Which token each position of this rank holds. The numbers are packed as if they were the ids."""
    prompt_tokens = len(batch.prompt_ids)
    numbers = torch.arange(1, prompt_tokens + batch.num_tokens + 1)
    numbered = replace(batch, prompt_ids=numbers[:prompt_tokens]).with_tokens(response_ids=numbers[prompt_tokens:])
    return pack(numbered, torch.device("cpu"), packed.group).input_ids[0]


def _of_all_ranks(own: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = own.new_empty(len(own) * group.size(), *own.shape[1:])
    dist.all_gather_into_tensor(whole, own.contiguous(), group=group)
    return whole
