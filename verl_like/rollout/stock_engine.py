"""The engine of last resort: `generate` of stock transformers, with the native engine's sampler.

Models differ in their caches and in how they take padding, so this engine relies on neither. Each step takes the
requests of one length, computes them from their start, and draws a round of tokens.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from verl_like.extras import kept_ids_of
from verl_like.models.heads import LogitRule
from verl_like.models.source import ModelSource
from verl_like.models.weights import Weights, fill, stored_tensors, with_memory
from verl_like.parallel.offload import Offload
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Completion, FinishReason, Request, check_lengths
from verl_like.rollout.native.adjustments import Adjustments
from verl_like.rollout.native.sampler import Sampler
from verl_like.rollout.stop_strings import StopStrings

ROUND_TOKENS = 128


@dataclass(eq=False)
class _Response:
    request: Request
    limit: int
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    kept_ids: list[np.ndarray] = field(default_factory=list)
    ending: FinishReason | None = None

    @property
    def length(self) -> int:
        return len(self.request.prompt_ids) + len(self.request.drawn_ids) + len(self.token_ids)

    def sequence(self) -> list[int]:
        return [*self.request.prompt_ids.tolist(), *self.request.drawn_ids.tolist(), *self.token_ids]

    def completion(self) -> Completion:
        log_probs = np.array(self.log_probs, np.float32) if self.request.log_probs else None
        token_ids = np.array(self.token_ids, np.int32)
        kept_ids = np.concatenate(self.kept_ids) if self.kept_ids else None
        return Completion(self.request.id, token_ids, log_probs, self.ending or "abort", kept_ids=kept_ids)


class StockEngine:
    def __init__(
        self, device: torch.device, source: ModelSource, plan: EnginePlan, vocabulary: int, stop_ids: Sequence[int]
    ) -> None:
        skeleton = source.stock_skeleton(
            source.config(), getattr(torch, plan.dtype), attn_implementation=plan.stock_attention
        )
        self._model = with_memory(skeleton, device)
        self._model.generation_config = GenerationConfig()  # without the checkpoint's stop ids
        self._device = device
        self._plan = plan
        self._stop_ids = stop_ids
        self._stop_strings = StopStrings(source)
        self._vocabulary = vocabulary
        self._sampler = Sampler(LogitRule(vocabulary), compile=False)
        self._responses: dict[int, _Response] = {}
        self._weights = Offload(keep=False)
        self._loaded = False
        if plan.sleep:
            self.sleep()

    @property
    def busy(self) -> bool:
        return bool(self._responses)

    def waiting(self) -> list[int]:
        return [id for id, response in self._responses.items() if not response.token_ids]

    def add(self, requests: Sequence[Request]) -> None:
        if not self._loaded:
            raise RuntimeError("The engine has no weights or is asleep.")
        check_lengths(requests, self._plan.max_length)
        for request in requests:
            self._responses[request.id] = _Response(request, request.tokens_left(self._plan.max_length))

    def abort(self, ids: Collection[int]) -> None:
        for id in ids:
            self._responses.pop(id, None)

    def pause(self) -> list[Completion]:
        paused = [response.completion() for response in self._responses.values()]
        self._responses.clear()
        return paused

    @torch.no_grad()
    def step(self) -> list[Completion]:
        if not self.busy:
            return []
        batch = self._next_batch()
        ids = torch.tensor([response.sequence() for response in batch], device=self._device)
        self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=ROUND_TOKENS,
            logits_processor=[lambda ids, logits: self._draw(batch, ids, logits)],
            stopping_criteria=[
                lambda *_, **__: torch.full_like(ids[:, 0], all(r.ending for r in batch), dtype=torch.bool)
            ],
        )
        return [self._responses.pop(response.request.id).completion() for response in batch if response.ending]

    def _next_batch(self) -> list[_Response]:
        """The oldest response, and others of its length, as far as the memory for the cache holds them."""
        length = next(iter(self._responses.values())).length
        alike = [response for response in self._responses.values() if response.length == length]
        rows = min(self._plan.max_requests, self._plan.cache_tokens // (length + ROUND_TOKENS))
        rows = min(rows, self._plan.prefill_tokens // length)
        return alike[: max(rows, 1)]

    def _draw(self, batch: list[_Response], ids: Tensor, logits: Tensor) -> Tensor:
        """Returns logits that leave `generate` no choice. A row that has ended runs on, and its tokens are dropped."""
        samplings = [response.request.sampling for response in batch]

        def column(name: str, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.tensor([getattr(sampling, name) for sampling in samplings], dtype=dtype, device=self._device)

        rows = {
            "temperature": column("temperature"),
            "top_k": column("top_k", torch.int64),
            "top_p": column("top_p"),
            "seed": torch.tensor([response.request.seed for response in batch], device=self._device),
            "length": torch.full_like(ids[:, 0], ids.shape[1] - 1),
        }
        seen = torch.zeros_like(logits[:, : self._vocabulary], dtype=torch.bool).scatter_(1, ids, True)
        adjustments = Adjustments(column("min_p"), column("repetition_penalty"), seen)
        most_k = max(sampling.top_k for sampling in samplings)
        uses_top_p = any(sampling.top_p < 1 for sampling in samplings)
        cut = self._sampler.adjusted_cut(logits, rows, most_k, uses_top_p, adjustments)
        tokens, log_probs = self._sampler.draw(cut, rows)
        kept = self._sampler.kept(cut, max(sampling.kept_width for sampling in samplings)).cpu().numpy()
        for response, token, log_prob, ids_kept in zip(batch, tokens.tolist(), log_probs.tolist(), kept, strict=True):
            if response.ending:
                continue
            self._record(response, token, log_prob)
            if response.request.sampling.kept_width:
                response.kept_ids.append(kept_ids_of(np.array([token]), ids_kept[None]))
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None].long(), 0.0)

    def _record(self, response: _Response, token: int, log_prob: float) -> None:
        response.token_ids.append(token)
        response.log_probs.append(log_prob)
        drawn = len(response.token_ids)
        is_stop_id = token in response.request.sampling.stop_ids(self._stop_ids)
        if is_stop_id or self._stop_strings.end(response.request, response.token_ids, checked=drawn - 1):
            response.ending = "stop"
        elif drawn == response.limit:
            response.ending = "length"

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        if self.busy:
            raise RuntimeError("Weights cannot change while requests run.")
        self._weights.restore()
        fill(stored_tensors(self._model), weights)
        self._loaded = True

    def sleep(self) -> None:
        self._weights.move_out(self._model.parameters())
        self._loaded = False

    def wake(self) -> None:
        """A cache lasts only for one step."""
