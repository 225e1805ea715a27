"""What a kernel may ask of this GPU, and how one kernel starts while the one before it ends."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Limits:
    capability: int  # the major version
    multiprocessors: int
    shared_bytes: int  # that one program can have

    @property
    def overlap(self) -> dict[str, Any]:
        """A launch's arguments for programmatic dependent launch, which came with Hopper."""
        return {"OVERLAP": self.capability >= 9, "launch_pdl": self.capability >= 9}


INTERPRETER = Limits(capability=8, multiprocessors=8, shared_bytes=2**17)


@cache
def limits_of(device: torch.device) -> Limits:
    if device.type != "cuda":
        return INTERPRETER
    card: Any = torch.cuda.get_device_properties(device)
    return Limits(card.major, card.multi_processor_count, card.shared_memory_per_block_optin)


@triton.jit
def let_next_start(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr) -> None:
    """Before this, a kernel must write nothing, and read only weights and the inputs of the whole forward pass."""
    if OVERLAP:
        gdc_wait()
