"""The output layers. The language head works in chunks of rows, so that all logits need not exist at once."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.models.families import logit_scale
from verl_like.planning.memory import HEAD_CHUNK_LOGITS

NEVER = -1e30  # the logit of an id that cannot be sampled; finite, so that 0 times it is 0
ROW_BLOCK = 128
PIECES_PER_CHUNK = 4


@dataclass(frozen=True)
class LogitRule:
    """What lies between the output layer and the softmax, apart from the temperature."""

    vocabulary: int  # ids from here on are spare: the tokenizer does not know them
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any, vocabulary: int) -> "LogitRule":
        config = model.config.get_text_config()
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(min(vocabulary, config.vocab_size), logit_scale(config), softcap)

    @property
    def rows(self) -> int:
        """Rows of the output layer that are computed: whole blocks, which keep the matrix product aligned."""
        return (self.vocabulary + ROW_BLOCK - 1) // ROW_BLOCK * ROW_BLOCK

    def project(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            bias = bias[: self.rows]
        return F.linear(hidden, weight[: self.rows], bias)

    def capped(self, raw: Tensor) -> Tensor:
        logits = raw.float()
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return logits

    def logits(self, raw: Tensor, temperature: float | Tensor) -> Tensor:
        logits = self.capped(raw) / temperature
        if raw.shape[-1] > self.vocabulary:
            spare = torch.arange(raw.shape[-1], device=raw.device) >= self.vocabulary
            logits = logits.masked_fill(spare, NEVER)
        return logits


class Readout(Protocol):
    """Further outputs of the language head, in ordinary torch code. Autograd derives it piece by piece."""

    @property
    def names(self) -> Sequence[str]: ...

    def __call__(self, raw: Tensor, rows: slice, rule: LogitRule, temperature: float) -> Tensor:
        """[rows, names] in float32, from what the output layer gives for these `rows` of the micro-batch's labels."""


@dataclass(frozen=True)
class LanguageHead:
    """Each label's log-probability and the entropy, at the sampling temperature."""

    rule: LogitRule
    temperature: float = 1.0
    keep_logits: bool = False  # for the backward pass, which otherwise computes them again
    chunk_rows: int | None = None
    squares: bool = False  # a pass without gradients also gives the sum of the squared probabilities

    def __call__(self, model: Any, hidden: Tensor, labels: Tensor, *readouts: Readout) -> dict[str, Tensor]:
        layer = model.get_output_embeddings()
        head = self if torch.is_grad_enabled() else replace(self, keep_logits=False)
        log_probs, entropy, *readings = _ChunkedHead.apply(hidden, layer.weight, layer.bias, labels, head, readouts)
        outputs = {"log_probs": log_probs, "entropy": entropy}
        for readout, reading in zip(readouts, readings, strict=True):
            outputs.update(zip(readout.names, reading.unbind(1), strict=True))
        if self.squares and not torch.is_grad_enabled():
            outputs["sum_pi_squared"] = self._squared_probabilities(layer, hidden)
        return outputs

    def _squared_probabilities(self, layer: Any, hidden: Tensor) -> Tensor:
        sums = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows in self.chunks(hidden):
            raw = self.rule.project(hidden[rows], layer.weight, layer.bias)
            probabilities = self.rule.logits(raw, self.temperature).softmax(-1)
            sums[rows] = probabilities.square_().sum(-1)
        return sums

    def chunks(self, hidden: Tensor) -> list[slice]:
        """As few as the limit allows, and of even size."""
        most = self.chunk_rows or HEAD_CHUNK_LOGITS[hidden.device.type] // self.rule.rows
        if self.keep_logits and hidden.is_cuda:  # the kernels work in place, so a larger chunk takes no more memory
            most *= 4
        return _even_slices(len(hidden), most)

    def pieces(self, raw: Tensor, chunk: slice) -> Iterator[tuple[Tensor, slice]]:
        """A chunk's logits and rows in smaller parts, which leave room for a readout's float32 temporaries."""
        most = self.chunk_rows or HEAD_CHUNK_LOGITS[raw.device.type] // self.rule.rows
        for piece in _even_slices(len(raw), math.ceil(most / PIECES_PER_CHUNK)):
            yield raw[piece], slice(chunk.start + piece.start, chunk.start + piece.stop)


def _even_slices(rows: int, most: int) -> list[slice]:
    count = math.ceil(rows / most)
    return [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]


def language_head(vocabulary: int, temperature: float, keep_logits: bool, squares: bool, model: Any) -> LanguageHead:
    """Greedy rollouts are scored at temperature 1."""
    return LanguageHead(LogitRule.of(model, vocabulary), temperature or 1.0, keep_logits, squares=squares)


def value_layer(model: Any) -> Any:
    return model.score if hasattr(model, "score") else model.classifier


class ValueHead:
    def __call__(self, model: Any, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        layer = value_layer(model)
        bias = None if layer.bias is None else layer.bias.float()
        return {"values": F.linear(hidden.float(), layer.weight.float(), bias)[:, 0]}


def _statistics(raw: Tensor, labels: Tensor, rule: LogitRule, temperature: float) -> Tensor:
    """[rows, 4]: log-probability, entropy, largest logit, and the log-sum-exp above that."""
    logits = rule.logits(raw, temperature)
    top = logits.amax(-1, keepdim=True)
    shifted = logits - top
    weights = shifted.exp()
    total = weights.sum(-1)
    log_total = total.log()
    chosen = shifted.gather(-1, labels[:, None])[:, 0]
    log_prob = chosen - log_total
    entropy = log_total - (weights * shifted).sum(-1) / total
    return torch.stack([log_prob, entropy, top[:, 0], log_total], 1)


def _raw_gradient(
    raw: Tensor, labels: Tensor, statistics: Tensor, upstream: Tensor, rule: LogitRule, temperature: float
) -> Tensor:
    """`upstream` is [rows, 2]: the loss's gradients for log-probability and entropy."""
    _, entropy, top, log_total = statistics[:, :, None].unbind(1)
    for_log_prob, for_entropy = upstream[:, :, None].unbind(1)
    log_p = rule.logits(raw, temperature) - top - log_total
    chosen = torch.arange(raw.shape[1], device=raw.device) == labels[:, None]
    gradient = chosen * for_log_prob - log_p.exp() * (for_log_prob + for_entropy * (log_p + entropy))
    if rule.softcap:
        gradient = gradient * (1 - (rule.capped(raw) / rule.softcap).square())
    return (gradient * (rule.scale / temperature)).to(raw.dtype)


class _Kernels(NamedTuple):
    statistics: Callable[..., Tensor]
    raw_gradient: Callable[..., Tensor]


def _kernels_for(device: torch.device) -> _Kernels:
    if device.type == "cuda":
        from verl_like.models import head_kernels

        return _Kernels(head_kernels.statistics, head_kernels.raw_gradient)
    return _Kernels(_statistics, _raw_gradient)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` is float32. cuBLAS adds a bfloat16 product to it in one pass."""
    if left.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)


@torch.enable_grad()
def _readout_gradient(
    raw: Tensor, rows: slice, head: LanguageHead, readouts: Sequence[Readout], upstreams: Sequence[Tensor]
) -> Tensor:
    leaf = raw.detach().requires_grad_()
    readings = [readout(leaf, rows, head.rule, head.temperature) for readout in readouts]
    (gradient,) = torch.autograd.grad(readings, leaf, [upstream[rows] for upstream in upstreams])
    return gradient


class _ChunkedHead(torch.autograd.Function):
    """Keeps four numbers per row. The backward pass computes each chunk's logits again, unless they were kept."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        head: LanguageHead,
        readouts: Sequence[Readout],
    ) -> tuple[Tensor, ...]:
        statistics = hidden.new_empty(len(hidden), 4, dtype=torch.float32)
        readings = [statistics.new_empty(len(hidden), len(readout.names)) for readout in readouts]
        ctx.kept_logits = deque()
        kernels = _kernels_for(hidden.device)
        for rows in head.chunks(hidden):
            raw = head.rule.project(hidden[rows], weight, bias)
            statistics[rows] = kernels.statistics(raw, labels[rows], head.rule, head.temperature)
            for readout, reading in zip(readouts, readings, strict=True):
                for piece, own_rows in head.pieces(raw, rows):
                    reading[own_rows] = readout(piece, own_rows, head.rule, head.temperature)
            if head.keep_logits:
                ctx.kept_logits.append(raw)
        ctx.save_for_backward(hidden, weight, bias, labels, statistics)
        ctx.head = head
        ctx.readouts = readouts
        return statistics[:, 0].clone(), statistics[:, 1].clone(), *readings

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, statistics = ctx.saved_tensors
        head = ctx.head
        rule = head.rule
        upstream = torch.stack(upstreams[:2], 1)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_gradient = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        kernels = _kernels_for(hidden.device)

        def label_gradient(raw: Tensor, rows: slice) -> Tensor:
            return kernels.raw_gradient(raw, labels[rows], statistics[rows], upstream[rows], rule, head.temperature)

        def whole_gradient(raw: Tensor, rows: slice) -> Tensor:
            """Overwrites `raw`."""
            for piece, own_rows in head.pieces(raw, rows):
                of_readouts = _readout_gradient(piece, own_rows, head, ctx.readouts, upstreams[2:])
                torch.add(label_gradient(piece, own_rows), of_readouts, out=piece)
            return raw

        for rows in head.chunks(hidden):
            raw = ctx.kept_logits.popleft() if ctx.kept_logits else rule.project(hidden[rows], weight, bias)
            gradient = whole_gradient(raw, rows) if ctx.readouts else label_gradient(raw, rows)
            torch.mm(gradient, weight[: rule.rows], out=hidden_gradient[rows])
            if weight_gradient is not None:
                _add_product(weight_gradient[: rule.rows], gradient.T, hidden[rows])
            if bias_gradient is not None:
                bias_gradient[: rule.rows].add_(gradient.sum(0, dtype=torch.float32))
        return hidden_gradient, weight_gradient, bias_gradient, None, None, None
