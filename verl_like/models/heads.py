"""The output layers. The language head works in chunks of rows, so that all logits need not exist at once."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.models.families import logit_scale
from verl_like.planning.memory import HEAD_CHUNK_LOGITS

NEVER = -1e30  # the logit of an id that cannot be sampled; finite, so that 0 times it is 0
ROW_BLOCK = 128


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
        return -(-self.vocabulary // ROW_BLOCK) * ROW_BLOCK

    def project(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(hidden, weight[: self.rows], None if bias is None else bias[: self.rows])

    def capped(self, raw: Tensor) -> Tensor:
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def logits(self, raw: Tensor, temperature: float | Tensor) -> Tensor:
        logits = self.capped(raw) / temperature
        if raw.shape[-1] > self.vocabulary:
            logits = logits.masked_fill(torch.arange(raw.shape[-1], device=raw.device) >= self.vocabulary, NEVER)
        return logits


@dataclass(frozen=True)
class LanguageHead:
    """Each label's log-probability and the entropy, at the sampling temperature."""

    rule: LogitRule
    temperature: float = 1.0
    keep_logits: bool = False  # for the backward pass, which otherwise computes them again
    chunk_rows: int | None = None
    squares: bool = False  # a pass without gradients also gives the sum of the squared probabilities

    def __call__(self, model: Any, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        layer = model.get_output_embeddings()
        head = self if torch.is_grad_enabled() else replace(self, keep_logits=False)
        log_probs, entropy = _ChunkedHead.apply(hidden, layer.weight, layer.bias, labels, head)
        outputs = {"log_probs": log_probs, "entropy": entropy}
        if self.squares and not torch.is_grad_enabled():
            outputs["sum_pi_squared"] = torch.empty_like(entropy)
            for rows in self.chunks(hidden):
                logits = self.rule.logits(self.rule.project(hidden[rows], layer.weight, layer.bias), self.temperature)
                outputs["sum_pi_squared"][rows] = logits.softmax(-1).square_().sum(-1)
        return outputs

    def chunks(self, hidden: Tensor) -> list[slice]:
        most = self.chunk_rows or HEAD_CHUNK_LOGITS[hidden.device.type] // self.rule.rows
        if self.keep_logits and hidden.is_cuda:  # the kernels work in place, so a larger chunk takes no more memory
            most *= 4
        count = -(-len(hidden) // most)
        return [slice(len(hidden) * i // count, len(hidden) * (i + 1) // count) for i in range(count)]

    def kernels(self, device: torch.device) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
        """The functions that give a chunk's statistics, and its logits' gradient."""
        if device.type == "cuda":
            from verl_like.models import head_kernels

            return head_kernels.statistics, head_kernels.raw_gradient
        return _statistics, _raw_gradient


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
    return torch.stack([chosen - log_total, log_total - (weights * shifted).sum(-1) / total, top[:, 0], log_total], 1)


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


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` is float32. cuBLAS adds a bfloat16 product to it in one pass."""
    if left.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)


class _ChunkedHead(torch.autograd.Function):
    """Keeps four numbers per row. The backward pass computes each chunk's logits again, unless they were kept."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: LanguageHead
    ) -> tuple[Tensor, Tensor]:
        statistics = hidden.new_empty(len(hidden), 4, dtype=torch.float32)
        ctx.kept = deque()
        statistics_of, _ = head.kernels(hidden.device)
        for rows in head.chunks(hidden):
            raw = head.rule.project(hidden[rows], weight, bias)
            statistics[rows] = statistics_of(raw, labels[rows], head.rule, head.temperature)
            if head.keep_logits:
                ctx.kept.append(raw)
        ctx.save_for_backward(hidden, weight, bias, labels, statistics)
        ctx.head = head
        return statistics[:, 0].clone(), statistics[:, 1].clone()

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, statistics = ctx.saved_tensors
        head, rule, upstream = ctx.head, ctx.head.rule, torch.stack(upstreams, 1)
        for_hidden = torch.empty_like(hidden)
        for_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        _, gradient_of = head.kernels(hidden.device)
        for rows in head.chunks(hidden):
            raw = ctx.kept.popleft() if ctx.kept else rule.project(hidden[rows], weight, bias)
            gradient = gradient_of(raw, labels[rows], statistics[rows], upstream[rows], rule, head.temperature)
            torch.mm(gradient, weight[: rule.rows], out=for_hidden[rows])
            if for_weight is not None:
                _add_product(for_weight[: rule.rows], gradient.T, hidden[rows])
            if for_bias is not None:
                for_bias[: rule.rows].add_(gradient.sum(0, dtype=torch.float32))
        return for_hidden, for_weight, for_bias, None, None
