"""What a delta layer keeps of each request, in place of pages.

`layer.states` is [rows, value heads, value dim, key dim] in float32. `layer.history` is [rows, taps, channels]: the
last inputs of the convolution, each at its position modulo the taps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verl_like.batch import offsets_of
from verl_like.models import delta_rule
from verl_like.models.attention import Segments, to_device
from verl_like.models.delta_layer import DeltaHeads, DeltaInputs
from verl_like.models.delta_layout import windows
from verl_like.models.recurrence import Recurrence
from verl_like.rollout.native.pages import FIRST_STATE, PREFIX_STATE
from verl_like.rollout.native.prefills import Admission


class States:
    def __init__(self, layers: Sequence[Any], slots: int) -> None:
        self.tensors: list[Tensor] = []
        self._taps = layers[0].conv_kernel_size
        rows = FIRST_STATE + slots
        for layer in layers:
            heads = layer.heads
            weight = layer.conv1d.weight
            layer.states = weight.new_zeros(rows, heads.values, heads.value_dim, heads.key_dim, dtype=torch.float32)
            layer.history = weight.new_zeros(rows, self._taps, sum(heads.widths))
            self.tensors += [layer.states, layer.history]

    def start_without_prefill(self, admission: Admission) -> None:
        """For requests whose prefix is empty, or has run in an earlier pass. This pass may overwrite that one's row."""
        prefilled = _runs_of_rows(admission)
        others = [start for start in admission.starts if start.state not in prefilled]
        fresh = [start.state for start in others if not len(start.prefix.ids)]
        continuing = [start.state for start in others if len(start.prefix.ids)]
        device = self.tensors[0].device
        if fresh:
            rows = to_device(torch.tensor(fresh), device)
            for tensor in self.tensors:
                tensor.index_fill_(0, rows, 0)
        if continuing:
            rows = to_device(torch.tensor(continuing), device)
            for tensor in self.tensors:
                tensor[rows] = tensor[PREFIX_STATE].clone()

    def prefill(self, admission: Admission, segments: Segments) -> "PrefillStates":
        return PrefillStates(segments, self._taps, _runs_of_rows(admission))


def _runs_of_rows(admission: Admission) -> dict[int, int]:
    """For each row that this pass fills, the index of the run that ends with its states."""
    of_runs = {run: index for index, run in enumerate(admission.prefills)}
    of_prefixes = {run.prefix: index for run, index in of_runs.items() if run.ids is run.prefix.ids}
    of_rows = {PREFIX_STATE: max(of_prefixes.values())} if of_prefixes else {}
    for start in admission.starts:
        if start.own_run:
            of_rows[start.state] = of_runs[start.own_run]
        elif start.prefix in of_prefixes:
            of_rows[start.state] = of_prefixes[start.prefix]
    return of_rows


class PrefillStates:
    """Runs the packed sequence, and stores what some of its segments end with."""

    def __init__(self, segments: Segments, taps: int, segment_of_row: dict[int, int]) -> None:
        device = segments.query_offsets.device
        self._recurrence = Recurrence(segments, taps)
        layout = self._recurrence.layout
        wanted = torch.tensor(list(segment_of_row.values()), dtype=torch.int64)
        in_running_order = layout.segment_order.argsort()[wanted]
        token_ends = offsets_of(torch.tensor(segments.query_lengths)[layout.segment_order])[1:]
        # A window has the oldest input first, whose position is the length less the taps.
        lengths = torch.tensor(segments.key_lengths)[wanted]
        tap_of_entry = (torch.arange(taps) - lengths[:, None]) % taps
        last_sources = layout.sources[to_device(token_ends[in_running_order] - 1, device)]
        self._sources = last_sources.gather(1, to_device(tap_of_entry, device))
        self._segments = to_device(in_running_order, device)
        self._rows = to_device(torch.tensor(list(segment_of_row), dtype=torch.int64), device)

    def __call__(self, layer: Any, inputs: DeltaInputs) -> Tensor:
        output, states = self._recurrence.run(inputs, all_states=True)
        layer.states[self._rows] = states.mT.contiguous()[self._segments]
        layer.history[self._rows] = windows(inputs.mixed, self._sources)
        return output


@dataclass
class DecodeStates:
    """One new token for each of these rows, after `lengths` tokens."""

    rows: Tensor
    lengths: Tensor

    def __call__(self, layer: Any, inputs: DeltaInputs) -> Tensor:
        heads, *tensors = inputs
        return delta_step(*tensors, layer.states, layer.history, self.rows, self.lengths, heads.keys)


# As in `decode_attention`, the writes are not declared.
@torch.library.custom_op("verl_like::delta_step", mutates_args=())
def delta_step(
    mixed: Tensor,
    weight: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    states: Tensor,
    history: Tensor,
    rows: Tensor,
    lengths: Tensor,
    key_heads: int,
) -> Tensor:
    _, value_heads, value_dim, key_dim = states.shape
    inputs = DeltaInputs(DeltaHeads(key_heads, key_dim, value_heads, value_dim), mixed, weight, log_decay, strength)
    if not mixed.is_cuda:
        return plain_step(inputs, states, history, rows, lengths)
    from verl_like.rollout.native.kernels.delta_step import step_in_place

    return step_in_place(inputs, states, history, rows, lengths)


@delta_step.register_fake
def _(mixed: Tensor, weight: Tensor, log_decay: Tensor, strength: Tensor, states: Tensor, *others: Any) -> Tensor:
    return mixed.new_empty(mixed.shape[0], *states.shape[1:3])


def plain_step(inputs: DeltaInputs, states: Tensor, history: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    taps = history.shape[1]
    history[rows, lengths % taps] = inputs.mixed
    oldest_first = (lengths[:, None] + 1 + torch.arange(taps, device=rows.device)) % taps
    columns = delta_rule.convolved(history[rows[:, None], oldest_first], inputs.weight, inputs.heads)
    output, new_states = delta_rule.one_token(*columns, inputs.log_decay, inputs.strength, states[rows].mT)
    states[rows] = new_states.mT
    return output.to(inputs.mixed.dtype).contiguous()
