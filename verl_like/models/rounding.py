"""Unbiased rounding, which keeps changes that are smaller than the spacing of bfloat16."""

import torch
from torch import Tensor

DROPPED_BITS = 16  # bfloat16 is the upper half of float32


def stochastic_bfloat16(matrix: Tensor, seed: int) -> Tensor:
    """Round each float32 entry to one of its two neighbours, so that the mean over seeds is the entry itself.

    An entry that bfloat16 can hold stays as it is. A seed gives the same result on every device.
    """
    generator = torch.Generator().manual_seed(seed)
    rows, columns = matrix.shape
    draws = torch.randint(2**DROPPED_BITS, (rows + columns,), generator=generator, dtype=torch.int32).to(matrix.device)
    # The noise of any two entries is independent, so errors cancel as they would with one draw for each entry.
    bits = draws[:rows, None] ^ draws[None, rows:]
    bits += matrix.view(torch.int32)
    bits >>= DROPPED_BITS
    rounded = bits.to(torch.int16).view(torch.bfloat16)
    return rounded.masked_fill_(matrix.isnan(), torch.nan)  # a carry can turn a NaN into 0
