"""The engine's own copy of the model, and its KV cache."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_like.batch import spans
from verl_like.models.attention import Segments, to_device
from verl_like.models.blocks import blocks_of
from verl_like.models.compilation import compile_block
from verl_like.models.families import head_layout
from verl_like.models.heads import LogitRule
from verl_like.models.packed_model import decode
from verl_like.models.source import ModelSource
from verl_like.models.vision import Images
from verl_like.models.weights import Weights, stored_buffers
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.native.fusion import fuse_projections
from verl_like.rollout.native.paged_attention import Decode, Prefill
from verl_like.rollout.native.scheduler import Admission, Prefix


class CachedModel:
    def __init__(
        self, source: ModelSource, plan: EnginePlan, vocabulary: int, device: torch.device, pages: int, page_tokens: int
    ) -> None:
        dtype = getattr(torch, plan.dtype)
        self._model, self._device, self._last_position = source.skeleton(dtype), device, plan.max_length - 1
        for parameter in self._model.parameters():  # in place, so that tied weights stay one
            empty = torch.nn.Parameter(torch.empty_like(parameter, device=device), requires_grad=False)
            torch.utils.swap_tensors(parameter, empty)
        self._model.to(device)
        self.parameters: dict[str, Tensor] = dict(self._model.named_parameters())
        self._buffers = stored_buffers(self._model)
        self.rule = LogitRule.of(self._model, vocabulary)
        self._vision = source.vision(self._model)
        fuse_projections(self._model.get_decoder())
        _, kv_heads, head_dim = head_layout(self._model.config.get_text_config())
        self._fused = _fused_blocks(self._model, plan) if device.type == "cuda" else None
        self.caches: list[Tensor] = []
        for block in blocks_of(self._model):
            self.caches.append(torch.zeros(2, pages, kv_heads, page_tokens, head_dim, dtype=dtype, device=device))
            for module in block.modules():  # an attribute, not an index, so that all blocks share one compilation
                module.kv_cache = self.caches[-1]
            if plan.graphs and not self._fused:
                block.forward = partial(_compiled_when_decoding, type(block).forward, block)

    def load(self, weights: Weights) -> None:
        missing = self.parameters | self._buffers
        for name, tensor in weights:
            missing.pop(name).copy_(tensor)
        if missing:
            raise RuntimeError(f"The engine got no weights for {len(missing)} parameters, such as {min(missing)}.")

    def prefill(self, admission: Admission) -> None:
        moved, page_tokens = partial(to_device, device=self._device), self.caches[0].shape[3]
        if prefixes := admission.prefills:
            lengths = torch.tensor([len(prefix.ids) for prefix in prefixes])
            none = torch.zeros_like(lengths)
            positions = spans(none, lengths)
            ids = torch.from_numpy(np.concatenate([prefix.ids for prefix in prefixes])).long()
            pages = np.concatenate([prefix.pages.repeat(page_tokens)[: len(prefix.ids)] for prefix in prefixes])
            segments = Segments(lengths, none, none, self._device)
            attend = Prefill(segments, moved(torch.from_numpy(pages).long()), moved(positions % page_tokens))
            self._hidden(moved(ids), moved(positions), attend, self._images(prefixes, ids, positions))
        if admission.copies:
            sources, targets = moved(torch.tensor(admission.copies)).T
            for cache in self.caches:
                cache[:, targets] = cache[:, sources]

    def _images(self, prefixes: list[Prefix], ids: Tensor, positions: Tensor) -> Images | None:
        ends = itertools.accumulate(len(prefix.ids) for prefix in prefixes)
        pictured = {prefix: end for prefix, end in zip(prefixes, ends, strict=True) if prefix.pictures}
        if not pictured or not self._vision:
            return None
        places = [(end - len(prefix.ids), end, prefix.pictures) for prefix, end in pictured.items()]
        images = Images(self._vision, ids, positions, places, slice(0, len(ids)), self._device)
        for prefix, shift in zip(pictured, images.shifts, strict=True):
            prefix.shift = shift
        return images

    def next_logits(self, tokens: Tensor, lengths: Tensor, shifts: Tensor, table: Tensor) -> Tensor:
        """The output layer's raw result after one more token per row."""
        positions = lengths.clamp(max=self._last_position)  # a row runs on to the end of the round in which it ends
        if self._vision:
            positions = positions + shifts
        hidden = self._hidden(tokens, positions, Decode(table, lengths))
        layer = self._model.get_output_embeddings()
        return self.rule.project(hidden, layer.weight, layer.bias)

    def _hidden(
        self, ids: Tensor, positions: Tensor, attend: Callable[..., Tensor], images: Images | None = None
    ) -> Tensor:
        if self._fused:
            return self._fused(ids, positions, attend)
        return decode(self._model, ids[None], positions[None], attend, images)


def _fused_blocks(model: Any, plan: EnginePlan) -> Callable[..., Tensor] | None:
    from verl_like.rollout.native.fused_blocks import FusedBlocks, has_llama_blocks

    return FusedBlocks(model, plan.max_length) if has_llama_blocks(model) else None


def _compiled_when_decoding(forward: Callable[..., Any], block: Any, *arguments: Any, **keywords: Any) -> Any:
    chosen = compile_block(forward) if isinstance(keywords["attend"], Decode) else forward
    return chosen(block, *arguments, **keywords)
