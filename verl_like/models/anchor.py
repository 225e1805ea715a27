"""Keeping the backward pass alike on all ranks, when some parameters see data on only some of them.

FSDP reduces only the gradients that exist, and autograd skips whatever needs no gradient. So a rank without an image,
or with an idle expert, would issue other collectives than the rest.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


def anchored(hidden: Tensor, parameters: Iterable[nn.Parameter]) -> Tensor:
    """The same values, which now depend on each trained one of `parameters` with a gradient of 0."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained or not torch.is_grad_enabled():
        return hidden
    return hidden + 0 * sum(parameter.flatten()[0] for parameter in trained)
