"""The gated delta layer of Qwen3-Next and Qwen3.5 (Yang et al., 2025), for packed sequences and for decoding.

transformers has no interface for it as it has for attention, so these classes take the place of its own. They keep its
parameters and submodules. What looks at other tokens goes through the forward pass's `recur` argument.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# transformers imports flash-linear-attention with these models, which says so in every process without a GPU.
warnings.filterwarnings("ignore", "Triton is not supported on current platform", module="fla")


class DeltaHeads(NamedTuple):
    """Each query and key head serves several consecutive value heads."""

    keys: int
    key_dim: int
    values: int
    value_dim: int

    @property
    def widths(self) -> list[int]:
        """Channels of the queries, keys and values."""
        return [self.keys * self.key_dim, self.keys * self.key_dim, self.values * self.value_dim]

    def split(self, mixed: Tensor) -> list[Tensor]:
        """[..., channels] to queries, keys and values as [..., heads, dim]."""
        dims = (self.key_dim, self.key_dim, self.value_dim)
        return [part.unflatten(-1, (-1, dim)) for part, dim in zip(mixed.split(self.widths, -1), dims, strict=True)]


class DeltaInputs(NamedTuple):
    heads: DeltaHeads
    mixed: Tensor  # [tokens, channels]: queries, keys and values before the convolution
    weight: Tensor  # [channels, 1, taps] of the convolution; the last tap is the token's own
    log_decay: Tensor  # [tokens, value heads], float32
    strength: Tensor  # [tokens, value heads]: how much of the old value a token replaces


Recur = Callable[[Any, DeltaInputs], Tensor]  # gives [tokens, value heads, value dim]


class DeltaLayer(nn.Module):
    """Qwen3.5's, which has one projection for each purpose."""

    @property
    def heads(self: Any) -> DeltaHeads:
        return DeltaHeads(self.num_k_heads, self.head_k_dim, self.num_v_heads, self.head_v_dim)

    def forward(self: Any, hidden_states: Tensor, *, recur: Recur, **unused: Any) -> Tensor:
        """[1, tokens, hidden] in and out."""
        mixed, gate, raw_strength, raw_decay = self.projected(hidden_states[0])
        log_decay = -self.A_log.float().exp() * F.softplus(raw_decay.float() + self.dt_bias)
        output = recur(self, DeltaInputs(self.heads, mixed, self.conv1d.weight, log_decay, raw_strength.sigmoid()))
        output = self.norm(output, gate.reshape(output.shape))
        return self.out_proj(output.flatten(1))[None]

    def projected(self: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.in_proj_qkv(hidden), self.in_proj_z(hidden), self.in_proj_b(hidden), self.in_proj_a(hidden)


class InterleavedDeltaLayer(DeltaLayer):
    """Qwen3-Next's, whose two projections are ordered by key head."""

    def projected(self: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        heads = self.heads
        values_of_a_key = heads.values // heads.keys * heads.value_dim
        wide = self.in_proj_qkvz(hidden).unflatten(1, (heads.keys, -1))
        query, key, value, gate = wide.split([heads.key_dim, heads.key_dim, values_of_a_key, values_of_a_key], 2)
        raw_strength, raw_decay = self.in_proj_ba(hidden).unflatten(1, (heads.keys, -1)).chunk(2, 2)
        mixed = torch.cat([query.flatten(1), key.flatten(1), value.flatten(1)], 1)
        return mixed, gate.flatten(1), raw_strength.flatten(1), raw_decay.flatten(1)


def delta_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, DeltaLayer)]
