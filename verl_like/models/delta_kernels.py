"""The gated delta rule on the kernels of flash-linear-attention."""

from collections.abc import Sequence
from functools import cache

import torch
from fla.ops.common import chunk_delta_h, chunk_o
from fla.ops.gated_delta_rule import chunk_bwd_wy, chunk_fwd_intra, chunk_fwd_wy, chunk_gated_delta_rule
from fla.ops.utils import cumsum
from torch import Tensor

from verl_like.models.attention import HOPPER
from verl_like.models.delta_layout import Wave
from verl_like.models.delta_rule import CHUNK

# One of each kernel's own candidates. Trying them all takes minutes, and lets the rounding depend on timings.
HOPPER_CHOICES = [
    (cumsum.chunk_local_cumsum_scalar_kernel, {"num_warps": 2}),
    (chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk, {"BK": 64, "num_stages": 2}),
    (chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_inter_solve, {"BK": 64, "BV": 64, "num_stages": 1}),
    (chunk_fwd_wy.chunk_gated_delta_rule_fwd_kernel_wy, {"num_warps": 4, "num_stages": 3}),
    (chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64, {"BV": 64, "num_warps": 4, "num_stages": 2}),
    (chunk_o.chunk_fwd_kernel_o, {"BK": 64}),
    (chunk_o.chunk_bwd_kernel_dv_local, {"num_warps": 4, "num_stages": 2}),
    (chunk_delta_h.chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64, {"BV": 64, "num_warps": 4, "num_stages": 2}),
    (chunk_bwd_wy.chunk_gated_delta_rule_bwd_kernel_wy_dqkg, {"BK": 64, "BV": 128, "num_warps": 4, "num_stages": 1}),
]


def run_wave(columns: Sequence[Tensor], wave: Wave, states: Tensor | None, keep_states: bool) -> tuple[Tensor, Tensor]:
    """`columns` are the queries, keys, values, log decays and strengths. Returns the outputs and the last states."""
    _skip_tuning(wave.offsets.device)
    output, states = chunk_gated_delta_rule(
        *(column[None] for column in columns),
        initial_state=states,
        output_final_state=keep_states,
        cu_seqlens=wave.offsets,
        chunk_indices=wave.chunks,  # or the host would wait for the device, to count them
        chunk_size=CHUNK,
    )
    return output.squeeze(0), states


@cache
def _skip_tuning(device: torch.device) -> None:
    if torch.cuda.get_device_capability(device)[0] != HOPPER:
        return
    for kernel, choice in HOPPER_CHOICES:
        tuner = kernel.fn
        chosen = [config for config in tuner.configs if choice.items() <= config.all_kwargs().items()]
        tuner.configs = chosen[:1] or tuner.configs
