"""The one attention function that every model runs, and the kernels behind it.

A forward pass carries an `attend` argument that knows what its tokens are: packed segments in training and in
prefill, one new token per request in decoding.
"""

import importlib.util
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from verl_like.batch import offsets_of, spans
from verl_like.models.tiled_attention import HEAD_DIMS, tile_tables, tiled_attention
from verl_like.parallel import ulysses

IMPLEMENTATION = "verl_like"
HOPPER = 9  # torch's FlashAttention-2 does not use its matrix instructions, so ours is faster there
# torch 2.11 takes fewer key-value heads as they come. Later versions raise unless they are told to.
_VARLEN_ASKS_FOR_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters


class Scoring(NamedTuple):
    """How one layer turns products of queries and keys into weights."""

    scale: float
    window: int | None  # keys that a query sees, its own included
    softcap: float | None


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Callable[[nn.Module, Tensor, Tensor, Tensor, Scoring], Tensor],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, dim] in, [1, tokens, heads, dim] out."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, getattr(module, "mask_window", sliding_window), softcap)
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return attend(module, query, key, value, scoring).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the work that is queued on the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Segments:
    """Runs of tokens. Each attends to its prefix, which lies elsewhere in the same sequence, and then to itself."""

    def __init__(
        self,
        lengths: Tensor,
        prefix_starts: Tensor,
        prefix_lengths: Tensor,
        device: torch.device,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        query_offsets, key_lengths = offsets_of(lengths), prefix_lengths + lengths
        starts = torch.stack([prefix_starts, query_offsets[:-1]], 1).flatten()
        self.key_index = to_device(spans(starts, torch.stack([prefix_lengths, lengths], 1).flatten()), device)
        self.query_offsets = to_device(query_offsets.int(), device)
        self.key_offsets = to_device(offsets_of(key_lengths).int(), device)
        self.query_lengths: list[int] = lengths.tolist()
        self.key_lengths: list[int] = key_lengths.tolist()
        self.longest_query, self.longest_key = max(self.query_lengths), max(self.key_lengths)
        self.attended_pairs = int((lengths * (2 * prefix_lengths + lengths + 1)).sum()) // 2
        self.group = group
        self.tiles = None
        if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == HOPPER:
            self.tiles = [to_device(table, device) for table in tile_tables(lengths, prefix_starts, prefix_lengths)]

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """[tokens, heads, dim] each; under Ulysses, this rank's tokens."""
        if self.group is not None:
            query, key, value = ulysses.split_heads(query, key, value, self.group)
        output = self._attend(query, key, value, scoring)
        return output if self.group is None else ulysses.split_tokens(output, self.group)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        plain_causal = not scoring.window and not scoring.softcap
        if self.tiles and plain_causal and query.dtype == torch.bfloat16 and query.shape[-1] in HEAD_DIMS:
            return tiled_attention(query, key, value, *self.tiles, scoring.scale)[0]
        # Each segment gets a copy of its prefix. Through float32, so that the copies' gradients add up in float32.
        key, value = (part.float().index_select(0, self.key_index).to(query.dtype) for part in (key, value))
        return kernel_for(query, scoring)(query, key, value, self, scoring)


Kernel = Callable[[Tensor, Tensor, Tensor, Segments, Scoring], Tensor]


def _flash_attention() -> Callable[..., Tensor] | None:
    if not torch.cuda.is_available() or not importlib.util.find_spec("flash_attn"):
        return None
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:  # built for another torch
        return None
    return flash_attn_varlen_func


_flash_attn_varlen = _flash_attention()


def kernel_for(query: Tensor, scoring: Scoring) -> Kernel:
    if not query.is_cuda or query.dtype != torch.bfloat16 or query.shape[-1] % 8 or query.shape[-1] > 256:
        return by_segment
    if not scoring.softcap:
        return torch_varlen
    return by_segment if _flash_attn_varlen is None else flash_varlen


def _layout(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    return segments.query_offsets, segments.key_offsets, segments.longest_query, segments.longest_key


def _window(scoring: Scoring) -> tuple[int, int]:
    return (scoring.window - 1 if scoring.window else -1, 0)


def flash_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    assert _flash_attn_varlen is not None
    options = {"softmax_scale": scoring.scale, "window_size": _window(scoring), "softcap": scoring.softcap or 0.0}
    return _flash_attn_varlen(query, key, value, *_layout(segments), causal=True, **options)


def torch_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    options: dict[str, Any] = {"scale": scoring.scale, "window_size": _window(scoring)}
    if _VARLEN_ASKS_FOR_GQA:
        options["enable_gqa"] = True
    output = varlen_attn(query.contiguous(), key, value, *_layout(segments), **options)
    assert isinstance(output, Tensor)
    return output


@torch.compiler.disable
def by_segment(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scoring: Scoring) -> Tensor:
    """Any device, type and scoring. The mask is explicit, because SDPA's causal flag aligns to the start."""
    queries = query.transpose(0, 1)[None].split(segments.query_lengths, 2)
    keys, values = (part.transpose(0, 1)[None].split(segments.key_lengths, 2) for part in (key, value))
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        positions = torch.arange(k.shape[2], device=q.device)
        visible = visible_keys(positions[-q.shape[2] :, None], positions, scoring)
        outputs.append(masked_attention(q, k, v, visible, scoring))
    return torch.cat(outputs, 2).squeeze(0).transpose(0, 1).contiguous()


def visible_keys(query_positions: Tensor, key_positions: Tensor, scoring: Scoring) -> Tensor:
    distance = query_positions - key_positions
    return (distance >= 0) & (distance < scoring.window) if scoring.window else distance >= 0


def masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """[batch, heads, tokens, dim], with fewer heads allowed for keys and values."""
    if not scoring.softcap:
        return F.scaled_dot_product_attention(query, key, value, visible, scale=scoring.scale, enable_gqa=True)
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = torch.tanh((query @ key.mT).float() * scoring.scale / scoring.softcap) * scoring.softcap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(value.dtype) @ value
