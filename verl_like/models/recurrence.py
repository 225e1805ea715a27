"""Delta layers over a packed sequence. A response starts from its prompt's last state and last few inputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from verl_like.models import delta_rule
from verl_like.models.attention import Segments
from verl_like.models.delta_layer import DeltaHeads, DeltaInputs
from verl_like.models.delta_layout import DeltaLayout, Wave, windows
from verl_like.parallel import ulysses

# The plain functions then hold as little for the backward pass as the kernels do, which the planner counts on.
_keeping_only_inputs = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Kernels(NamedTuple):
    convolve: Callable[[DeltaInputs, DeltaLayout], Sequence[Tensor]]  # gives queries, keys and values in running order
    run_wave: Callable[[Sequence[Tensor], Wave, Tensor | None, bool], tuple[Tensor, Tensor]]


class Recurrence:
    """The `recur` argument of a packed forward pass."""

    def __init__(self, segments: Segments, taps: int) -> None:
        self.layout = DeltaLayout(segments, taps)
        self._group = segments.group

    @torch.compiler.disable
    def __call__(self, layer: Any, inputs: DeltaInputs) -> Tensor:
        """Under Ulysses, it gets and gives this rank's tokens."""
        if self._group is None:
            return self.run(inputs)[0]
        output, _ = self.run(_own_heads(inputs, self._group))
        return ulysses.split_tokens(output, self._group)

    def run(self, inputs: DeltaInputs, all_states: bool = False) -> tuple[Tensor, Tensor]:
        """The outputs, and the last states in running order: of the prompts, and on request of the responses too."""
        layout = self.layout
        kernels = kernels_for(inputs.mixed)
        gates = [gate.index_select(0, layout.places) for gate in (inputs.log_decay, inputs.strength)]
        columns = [*kernels.convolve(inputs, layout), *gates]
        sizes = [sum(layout.prompts.lengths), sum(layout.responses.lengths)]
        of_prompts, of_responses = zip(*(column.split(sizes) for column in columns), strict=True)

        output, states = kernels.run_wave(of_prompts, layout.prompts, None, True)
        if layout.responses.lengths:
            handed = states.index_select(0, layout.prompt_of_responses)
            later_output, later_states = kernels.run_wave(of_responses, layout.responses, handed, all_states)
            output = torch.cat([output, later_output])
            if all_states:
                states = torch.cat([states, later_states])
        output = torch.empty_like(output).index_copy_(0, layout.places, output)
        return output.to(inputs.mixed.dtype), states


def kernels_for(mixed: Tensor) -> Kernels:
    if not mixed.is_cuda or mixed.dtype != torch.bfloat16:
        return Kernels(_convolve_plainly, _run_plainly)
    from verl_like.models import delta_convolution, delta_kernels

    return Kernels(delta_convolution.convolve, delta_kernels.run_wave)


def _convolve_plainly(inputs: DeltaInputs, layout: DeltaLayout) -> Sequence[Tensor]:
    def convolved(mixed: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return delta_rule.convolved(windows(mixed.float(), sources), weight, heads)

    sources = layout.sources
    heads = inputs.heads
    return _keeping_only_inputs(convolved, inputs.mixed, inputs.weight)


def _run_plainly(
    columns: Sequence[Tensor], wave: Wave, states: Tensor | None, keep_states: bool
) -> tuple[Tensor, Tensor]:
    """`columns` are the queries, keys, values, log decays and strengths."""
    _, key, value, _, _ = columns
    if states is None:
        states = key.new_zeros(len(wave.lengths), value.shape[1], key.shape[2], value.shape[2])
    segments = zip(*(column.split(wave.lengths) for column in columns), states, strict=True)
    results = [_keeping_only_inputs(delta_rule.one_sequence, *segment) for segment in segments]
    outputs, last_states = zip(*results, strict=True)
    return torch.cat(outputs), torch.stack(last_states)


def _own_heads(inputs: DeltaInputs, group: dist.ProcessGroup) -> DeltaInputs:
    """This rank's tokens with all heads, to all tokens with this rank's heads."""
    ranks = group.size()
    heads = inputs.heads
    keys = math.lcm(heads.keys, ranks)  # key heads are repeated until the ranks can share them evenly

    def by_rank(rows: Tensor) -> Tensor:
        """[rows, channels] to [ranks, rows, a rank's channels]."""
        query, key, value = heads.split(rows)
        if keys > heads.keys:
            query = query.repeat_interleave(keys // heads.keys, 1)
            key = key.repeat_interleave(keys // heads.keys, 1)
        return torch.cat([part.reshape(len(rows), ranks, -1).transpose(0, 1) for part in (query, key, value)], 2)

    gates = torch.stack([inputs.log_decay, inputs.strength.float()], 2)
    gates = ulysses.all_tokens(gates.unflatten(1, (ranks, -1)).transpose(0, 1), group)
    return DeltaInputs(
        heads=DeltaHeads(keys // ranks, heads.key_dim, heads.values // ranks, heads.value_dim),
        mixed=ulysses.all_tokens(by_rank(inputs.mixed), group),
        weight=by_rank(inputs.weight[:, 0].T)[group.rank()].T[:, None],
        log_decay=gates[..., 0],
        strength=gates[..., 1].to(inputs.strength.dtype),
    )
