"""The engine's own copy of the model, and its caches: pages of keys and values, and recurrent states."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_like.batch import offsets_of, spans
from verl_like.models.attention import Segments, to_device
from verl_like.models.blocks import blocks_of
from verl_like.models.compilation import compile_block
from verl_like.models.delta_layer import Recur, delta_layers
from verl_like.models.families import head_layout
from verl_like.models.heads import LogitRule
from verl_like.models.packed_model import decode
from verl_like.models.source import ModelSource
from verl_like.models.vision import Images
from verl_like.models.weights import Weights, fill, stored_tensors, with_memory
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.native.bundles import find_bundles, saved_pages
from verl_like.rollout.native.fusion import fuse_projections
from verl_like.rollout.native.paged_attention import Decode, Prefill
from verl_like.rollout.native.prefills import Admission, PartialCopy, Prefix, Run
from verl_like.rollout.native.states import DecodeStates, States

BYTES_WORTH_A_KERNEL = 80e6  # that one layer reads less; bundles break even there on an H200


class CachedModel:
    def __init__(
        self, source: ModelSource, plan: EnginePlan, vocabulary: int, device: torch.device, pages: int, page_tokens: int
    ) -> None:
        dtype = getattr(torch, plan.dtype)
        self._model = with_memory(source.skeleton(dtype), device)
        self._device = device
        self._page_tokens = page_tokens
        self._last_position = plan.max_length - 1
        self.parameters: dict[str, Tensor] = dict(self._model.named_parameters())
        self._targets = stored_tensors(self._model)  # under their names from before the fusion
        self.rule = LogitRule.of(self._model, vocabulary)
        self._vision = source.vision(self._model)
        fuse_projections(self._model.get_decoder())
        _, kv_heads, head_dim = head_layout(self._model.config.get_text_config())
        self._fused = _fused_blocks(self._model, plan) if device.type == "cuda" else None
        self._pages: list[Tensor] = []
        for block in blocks_of(self._model):
            if not delta_layers(block):
                self._pages.append(torch.zeros(2, pages, kv_heads, page_tokens, head_dim, dtype=dtype, device=device))
                for module in block.modules():  # an attribute, not an index, so that all blocks share one compilation
                    module.kv_cache = self._pages[-1]
            if plan.graphs and not self._fused:
                block.forward = partial(_compiled_when_decoding, type(block).forward, block)
        layers = delta_layers(self._model)
        self._states = States(layers, plan.max_requests) if layers else None
        self.caches = self._pages + (self._states.tensors if self._states else [])

    @property
    def module(self) -> Any:
        return self._model

    def load(self, weights: Weights) -> None:
        fill(self._targets, weights)

    def prefill(self, admission: Admission) -> None:
        if self._states:
            self._states.start_without_prefill(admission)
        if admission.prefills:
            self._store_runs(admission)
        if admission.copies:
            sources, targets = self._on_device(torch.tensor(admission.copies)).T
            for cache in self._pages:
                cache[:, targets] = cache[:, sources]
        if admission.partial_copies:
            self._copy_partly(admission.partial_copies)

    def _store_runs(self, admission: Admission) -> None:
        """All in one packed sequence, as the trainer packs a prompt and its responses."""
        runs = admission.prefills
        lengths = torch.tensor([len(run.ids) for run in runs])
        prefix_lengths = torch.tensor([run.start for run in runs])
        offsets = offsets_of(lengths)
        # Runs that start at position 0 have no prefix. Each of the others has the last such run before it.
        is_first = prefix_lengths == 0
        prefix_starts = torch.where(is_first, offsets[:-1], 0).cummax(0).values.masked_fill(is_first, 0)
        segments = Segments(lengths, prefix_starts, prefix_lengths, self._device)

        ids = torch.from_numpy(np.concatenate([run.ids for run in runs])).long()
        positions = spans(prefix_lengths, lengths)
        pages = torch.from_numpy(np.concatenate([self._page_of_each_token(run) for run in runs])).long()
        attend = Prefill(segments, self._on_device(pages), self._on_device(positions % self._page_tokens))
        images = self._images(runs, offsets.tolist(), ids, positions)
        recur = self._states.prefill(admission, segments) if self._states else None
        self._hidden(self._on_device(ids), self._on_device(positions), attend, recur, images)

    def _page_of_each_token(self, run: Run) -> np.ndarray:
        return run.pages.repeat(self._page_tokens)[run.start : run.start + len(run.ids)]

    def _copy_partly(self, copies: list[PartialCopy]) -> None:
        sources, targets, tokens = torch.tensor(copies).T
        sources = self._on_device(sources.repeat_interleave(tokens))
        targets = self._on_device(targets.repeat_interleave(tokens))
        offsets = self._on_device(spans(torch.zeros_like(tokens), tokens))
        for cache in self._pages:
            cache[:, targets, :, offsets] = cache[:, sources, :, offsets]

    def _on_device(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self._device)

    def _images(self, runs: list[Run], offsets: list[int], ids: Tensor, positions: Tensor) -> Images | None:
        """Also tells each prefix its shift."""
        starts: dict[Prefix, int] = {}
        ends: dict[Prefix, int] = {}
        for index, run in enumerate(runs):
            if run.prefix.images:
                starts.setdefault(run.prefix, offsets[index])
                ends[run.prefix] = offsets[index + 1]
        if not starts or not self._vision:
            return None
        places = [(starts[prefix], ends[prefix], prefix.images) for prefix in starts]
        images = Images(self._vision, ids, positions, places, slice(0, len(ids)), self._device)
        for prefix, shift in zip(starts, images.shifts, strict=True):
            prefix.shift = shift
        return images

    def bundles_in(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """None where they would save too little. Compiled blocks get none, or they would be compiled twice."""
        if self._fused is None:
            return None
        bundles = find_bundles(table)
        saved_bytes = saved_pages(*bundles) * self._pages[0][:, 0].nbytes
        return bundles if saved_bytes >= BYTES_WORTH_A_KERNEL else None

    def next_logits(self, tokens: Tensor, shifts: Tensor, states: Tensor, attend: Decode) -> Tensor:
        """The output layer's raw result after one more token per row."""
        lengths = attend.lengths
        positions = lengths.clamp(max=self._last_position)  # a row runs on to the end of the round in which it ends
        if self._vision:
            positions = positions + shifts
        recur = DecodeStates(states, lengths) if self._states else None
        hidden = self._hidden(tokens, positions, attend, recur)
        layer = self._model.get_output_embeddings()
        return self.rule.project(hidden, layer.weight, layer.bias)

    def _hidden(
        self,
        ids: Tensor,
        positions: Tensor,
        attend: Callable[..., Tensor],
        recur: Recur | None,
        images: Images | None = None,
    ) -> Tensor:
        if self._fused:
            return self._fused(ids, positions, attend)
        return decode(self._model, ids[None], positions[None], attend, images, recur)


def _fused_blocks(model: Any, plan: EnginePlan) -> Callable[..., Tensor] | None:
    from verl_like.rollout.native.fused_blocks import FusedBlocks, has_llama_blocks

    return FusedBlocks(model, plan.max_length) if has_llama_blocks(model) else None


def _compiled_when_decoding(forward: Callable[..., Any], block: Any, *arguments: Any, **keywords: Any) -> Any:
    chosen = compile_block(forward) if isinstance(keywords["attend"], Decode) else forward
    return chosen(block, *arguments, **keywords)
