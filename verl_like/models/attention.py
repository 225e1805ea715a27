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
from verl_like.models.sinks import AttentionWithSinks
from verl_like.models.tiled_attention import HEAD_DIMS, tile_tables, tiled_attention
from verl_like.parallel import ulysses

IMPLEMENTATION = "verl_like"
HOPPER = 9  # torch's FlashAttention-2 does not use its matrix instructions, so ours is faster there
WIDEST_FLASH_HEAD = 256
# torch 2.11 takes fewer key-value heads as they come. Later versions raise unless they are told to.
_VARLEN_ASKS_FOR_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters


class AttentionRule(NamedTuple):
    """How one layer turns products of queries and keys into weights."""

    scale: float
    window: int | None  # keys that a query sees, its own included
    softcap: float | None
    sinks: Tensor | None = None  # [heads]: a logit that takes part in each softmax, and has no value


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Callable[[nn.Module, Tensor, Tensor, Tensor, AttentionRule], Tensor],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, dim] in, [1, tokens, heads, dim] out."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = getattr(module, "mask_window", sliding_window)  # see families/mask_windows.py
    rule = AttentionRule(scale, window, softcap, s_aux)
    query = query.squeeze(0).transpose(0, 1)
    key = key.squeeze(0).transpose(0, 1)
    value = value.squeeze(0).transpose(0, 1)
    return attend(module, query, key, value, rule).unsqueeze(0), None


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
        self.lengths = lengths
        self.prefix_starts = prefix_starts
        self.prefix_lengths = prefix_lengths
        query_offsets = offsets_of(lengths)
        key_lengths = prefix_lengths + lengths
        # The keys of a segment are two runs of tokens: its prefix, and then itself.
        run_starts = torch.stack([prefix_starts, query_offsets[:-1]], 1).flatten()
        run_lengths = torch.stack([prefix_lengths, lengths], 1).flatten()
        self.key_index = to_device(spans(run_starts, run_lengths), device)
        self.query_offsets = to_device(query_offsets.int(), device)
        self.key_offsets = to_device(offsets_of(key_lengths).int(), device)
        self.query_lengths: list[int] = lengths.tolist()
        self.key_lengths: list[int] = key_lengths.tolist()
        self.longest_query = max(self.query_lengths)
        self.longest_key = max(self.key_lengths)
        self.attended_pairs = int((lengths * (2 * prefix_lengths + lengths + 1)).sum()) // 2
        self.group = group
        self.tiles = None
        if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == HOPPER:
            self.tiles = [to_device(table, device) for table in tile_tables(lengths, prefix_starts, prefix_lengths)]

    def in_chunks(self, size: int) -> "Segments":
        """The same tokens, if each sees only those whose positions lie in the same chunk of `size` as its own."""
        if self.longest_key <= size:
            return self
        pieces = []
        for length, prefix_start, prefix_length in torch.stack(
            [self.lengths, self.prefix_starts, self.prefix_lengths], 1
        ).tolist():
            seen = prefix_length % size  # the end of the prefix, which shares a chunk with the segment's start
            first_length = min(length, size - seen)
            pieces.append((first_length, prefix_start + prefix_length - seen, seen))
            pieces += [(min(size, length - start), 0, 0) for start in range(first_length, length, size)]
        lengths, prefix_starts, prefix_lengths = torch.tensor(pieces).T
        chunked = Segments(lengths, prefix_starts, prefix_lengths, self.key_index.device, self.group)
        chunked.tiles = None  # they need the segments with one prefix to follow it directly
        return chunked

    def __call__(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """[tokens, heads, dim] each; under Ulysses, this rank's tokens."""
        value_dim = value.shape[-1]
        if value_dim < key.shape[-1]:  # as in latent attention; the kernels and Ulysses need one width
            padded = F.pad(value, (0, key.shape[-1] - value_dim))
            return self(module, query, key, padded, rule)[..., :value_dim]
        if self.group is None:
            return self._attend(query, key, value, rule)
        if rule.sinks is not None:
            own_sinks = rule.sinks.chunk(self.group.size())[self.group.rank()]
            rule = AttentionRule(rule.scale, rule.window, rule.softcap, own_sinks)
        query, key, value = ulysses.split_heads(query, key, value, self.group)
        output = self._attend(query, key, value, rule)
        return ulysses.split_tokens(output, self.group)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        plain_causal = not rule.window and not rule.softcap and rule.sinks is None
        if self.tiles and plain_causal and query.dtype == torch.bfloat16 and query.shape[-1] in HEAD_DIMS:
            return tiled_attention(query, key, value, *self.tiles, rule.scale)[0]
        # Each segment gets a copy of its prefix. Through float32, so that the copies' gradients add up in float32.
        key = key.float().index_select(0, self.key_index).to(query.dtype)
        value = value.float().index_select(0, self.key_index).to(query.dtype)
        kernel = kernel_for(query, rule)
        return kernel(query, key, value, self, rule)


Kernel = Callable[[Tensor, Tensor, Tensor, Segments, AttentionRule], Tensor]


def _flash_attention() -> Callable[..., Tensor] | None:
    if not torch.cuda.is_available() or not importlib.util.find_spec("flash_attn"):
        return None
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:  # built for another torch
        return None
    return flash_attn_varlen_func


_flash_attn_varlen = _flash_attention()


def kernel_for(query: Tensor, rule: AttentionRule) -> Kernel:
    head_dim = query.shape[-1]
    if not query.is_cuda or query.dtype != torch.bfloat16 or head_dim % 8 or head_dim > WIDEST_FLASH_HEAD:
        return by_segment
    if rule.sinks is not None:
        return by_segment if rule.softcap else torch_varlen_with_sinks
    if not rule.softcap:
        return torch_varlen
    return by_segment if _flash_attn_varlen is None else flash_varlen


def _layout(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    return segments.query_offsets, segments.key_offsets, segments.longest_query, segments.longest_key


def _window(rule: AttentionRule) -> tuple[int, int]:
    """Keys to the left and to the right of a query, as FlashAttention counts them. -1 is no limit."""
    left = rule.window - 1 if rule.window else -1
    return left, 0


def flash_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    assert _flash_attn_varlen is not None
    options = {"softmax_scale": rule.scale, "window_size": _window(rule), "softcap": rule.softcap or 0.0}
    return _flash_attn_varlen(query, key, value, *_layout(segments), causal=True, **options)


def torch_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    options: dict[str, Any] = {"scale": rule.scale, "window_size": _window(rule)}
    if _VARLEN_ASKS_FOR_GQA:
        options["enable_gqa"] = True
    output = varlen_attn(query.contiguous(), key, value, *_layout(segments), **options)
    assert isinstance(output, Tensor)
    return output


@torch.compiler.disable
def torch_varlen_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule
) -> Tensor:
    return AttentionWithSinks.apply(
        query.contiguous(), key, value, rule.sinks, _layout(segments), rule.scale, _window(rule)
    )


@torch.compiler.disable
def by_segment(query: Tensor, key: Tensor, value: Tensor, segments: Segments, rule: AttentionRule) -> Tensor:
    """For any device, type and rule. The mask is explicit, because SDPA's causal flag aligns to the start."""
    queries = query.transpose(0, 1)[None].split(segments.query_lengths, 2)
    keys = key.transpose(0, 1)[None].split(segments.key_lengths, 2)
    values = value.transpose(0, 1)[None].split(segments.key_lengths, 2)
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        key_positions = torch.arange(k.shape[2], device=q.device)
        query_positions = key_positions[-q.shape[2] :, None]
        visible = visible_keys(query_positions, key_positions, rule)
        outputs.append(masked_attention(q, k, v, visible, rule))
    return torch.cat(outputs, 2).squeeze(0).transpose(0, 1).contiguous()


def visible_keys(query_positions: Tensor, key_positions: Tensor, rule: AttentionRule) -> Tensor:
    distance = query_positions - key_positions
    if rule.window:
        return (distance >= 0) & (distance < rule.window)
    return distance >= 0


def masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, rule: AttentionRule) -> Tensor:
    """[batch, heads, tokens, dim], with fewer heads allowed for keys and values."""
    plain_softmax = not rule.softcap and rule.sinks is None
    if plain_softmax and query.shape[-1] <= WIDEST_FLASH_HEAD:
        return F.scaled_dot_product_attention(query, key, value, visible, scale=rule.scale, enable_gqa=True)
    queries_per_key = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(queries_per_key, 1)
    value = value.repeat_interleave(queries_per_key, 1)
    if plain_softmax:  # on a GPU, the only kernel for wide heads that keeps no weights takes no shared heads
        return F.scaled_dot_product_attention(query, key, value, visible, scale=rule.scale)
    scores = (query @ key.mT).float() * rule.scale
    if rule.softcap:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if rule.sinks is None:
        return scores.softmax(-1).to(value.dtype) @ value
    mass = torch.logaddexp(scores.logsumexp(-1, keepdim=True), rule.sinks.float()[:, None, None])
    return (scores - mass).exp().to(value.dtype) @ value
