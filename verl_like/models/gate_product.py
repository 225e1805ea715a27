"""An MLP's two wide products and its gate as one kernel, for many rows on Hopper.

Each multiprocessor runs one program, which takes tiles in turn. A tile holds some gates and their partners.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from verl_like.models.attention import HOPPER

FEWEST_ROWS = 2048  # below this, the tiles are too few to be dealt out evenly
ROWS = 128
GATES = 128
INPUTS = 64
ROW_TILES_IN_A_BAND = 16  # whose inputs stay in the L2 cache while all weights pass by


def suits(hidden: Tensor, width: int) -> bool:
    """For a layer with `width` gates."""
    rows, inputs = hidden.shape
    is_hopper = hidden.is_cuda and torch.cuda.get_device_capability(hidden.device)[0] == HOPPER
    is_aligned = hidden.dtype == torch.bfloat16 and inputs % 8 == 0 and width % 8 == 0
    return is_hopper and is_aligned and rows >= FEWEST_ROWS


def gate_product(hidden: Tensor, weight: Tensor, keep: bool) -> list[Tensor]:
    """`weight` has the gate's rows and then the up projection's.

    Gives `silu(gate) * up`, and with `keep` also `gate` and `up`.
    """
    rows, inputs = hidden.shape
    width = len(weight) // 2
    results = [hidden.new_empty(rows, width) for _ in range(3 if keep else 1)]
    gated, *kept = (TensorDescriptor.from_tensor(result, [ROWS, GATES]) for result in results)
    programs = torch.cuda.get_device_properties(hidden.device).multi_processor_count if hidden.is_cuda else 3
    _multiply[(programs,)](
        TensorDescriptor.from_tensor(hidden, [ROWS, INPUTS]),
        TensorDescriptor.from_tensor(weight.view(2, width, inputs), [2, GATES, INPUTS]),
        gated, *(kept or (None, None)), triton.cdiv(rows, ROWS),
        COLUMN_TILES=triton.cdiv(width, GATES), STEPS=triton.cdiv(inputs, INPUTS), BAND=ROW_TILES_IN_A_BAND,
        ROWS=ROWS, GATES=GATES, INPUTS=INPUTS, num_warps=8, num_stages=3,
    )  # fmt: skip
    return results


@triton.jit
def _place(tile, row_tiles, COLUMN_TILES: tl.constexpr, BAND: tl.constexpr):
    """A tile's row and column, counted in tiles."""
    band_start = tile // (BAND * COLUMN_TILES) * BAND
    height = tl.minimum(row_tiles - band_start, BAND)
    within = tile % (BAND * COLUMN_TILES)
    return band_start + within % height, within // height


@triton.jit(do_not_specialize=["row_tiles"])
def _multiply(
    hidden, weight, gated, gates, ups, row_tiles,
    COLUMN_TILES: tl.constexpr, STEPS: tl.constexpr, BAND: tl.constexpr,
    ROWS: tl.constexpr, GATES: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    programs = tl.num_programs(0)
    stored_tile = tl.program_id(0) - programs  # counted apart, so that the next tile's reads can overtake the stores
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, programs, flatten=True):
        row, column = _place(tile, row_tiles, COLUMN_TILES, BAND)
        total = tl.zeros([ROWS, 2 * GATES], tl.float32)
        for step in range(STEPS):
            values = hidden.load([row * ROWS, step * INPUTS])
            weights = weight.load([0, column * GATES, step * INPUTS]).reshape(2 * GATES, INPUTS)
            total = tl.dot(values, tl.trans(weights), total)

        stored_tile += programs
        stored_row, stored_column = _place(stored_tile, row_tiles, COLUMN_TILES, BAND)
        corner = [stored_row * ROWS, stored_column * GATES]
        gate, up = tl.split(tl.permute(tl.reshape(total, [ROWS, 2, GATES]), [0, 2, 1]))
        if gates is not None:
            gates.store(corner, gate.to(gates.dtype))
            ups.store(corner, up.to(ups.dtype))
        gated.store(corner, (gate * tl.sigmoid(gate) * up).to(gated.dtype))
