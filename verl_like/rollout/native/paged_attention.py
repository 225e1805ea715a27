"""Attention over the paged cache. A layer's cache is [2, pages, kv heads, page tokens, dim]: keys, then values."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verl_like.models.attention import AttentionRule, Segments, masked_attention, visible_keys
from verl_like.rollout.native.bundles import Bundles


@dataclass
class Prefill:
    """Attends within the packed sequence, and stores each token's key and value at its page and offset."""

    segments: Segments
    pages: Tensor
    offsets: Tensor

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionRule) -> Tensor:
        _store(module.kv_cache, self.pages, self.offsets, key, value)
        return self.segments(module, query, key, value, scoring)


@dataclass
class Decode:
    """One new token per row, after the `lengths` tokens in the row's pages."""

    table: Tensor
    lengths: Tensor
    bundles: Bundles | None = None

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: AttentionRule) -> Tensor:
        window = scoring.window or 0
        softcap = scoring.softcap or 0.0
        places = (module.kv_cache, self.table, self.lengths, list(self.bundles or ()))
        return decode_attention(query, key, value, *places, scoring.scale, window, softcap)


# The write to the cache is not declared: the compiler might copy the whole cache to honour it, and nothing but this
# operator reads the cache within a block.
@torch.library.custom_op("verl_like::decode_attention", mutates_args=())
def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    bundles: list[Tensor],
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    """`bundles` holds the fields of `Bundles`, or nothing. They change only the speed."""
    scoring = AttentionRule(scale, window or None, softcap or None)
    if not query.is_cuda:
        return gathering_attention(query, key, value, cache, table, lengths, scoring)
    from verl_like.rollout.native.kernels.split_kv import split_kv_attention

    return split_kv_attention(query, key, value, cache, table, lengths, scoring, Bundles(*bundles) if bundles else None)


@decode_attention.register_fake
def _(query: Tensor, *others: Any) -> Tensor:
    return query.new_empty(query.shape)


def gathering_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scoring: AttentionRule
) -> Tensor:
    """The obvious way: copy each row's pages together."""
    page_tokens = cache.shape[3]
    last_pages = table.gather(1, lengths[:, None] // page_tokens)[:, 0]
    _store(cache, last_pages, lengths % page_tokens, key, value)
    used_pages = table[:, : int(lengths.max()) // page_tokens + 1]
    keys, values = cache[:, used_pages].transpose(2, 3).flatten(3, 4)  # [rows, kv heads, tokens, dim] each
    visible = visible_keys(lengths[:, None], torch.arange(keys.shape[2], device=keys.device), scoring)
    return masked_attention(query[:, :, None], keys, values, visible[:, None, None], scoring)[:, :, 0].contiguous()


def _store(cache: Tensor, pages: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
    cache[0][pages, :, offsets] = key
    cache[1][pages, :, offsets] = value
