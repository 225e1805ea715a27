"""A model that cannot be packed runs one sequence at a time, through all of its own code, up to its own logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from verl_like.models.heads import LanguageHead, LogitRule, Readout
from verl_like.models.wrappers import body_of


def runs_stock(model: Any) -> bool:
    """`ModelSource.skeleton` decides."""
    return getattr(model, "runs_stock", False)


def stock_outputs(model: Any, input_ids: Tensor) -> Tensor:
    """[1, tokens] of one sequence to its logits, [tokens, ids]. A value model gives its final hidden states."""
    if model.get_output_embeddings() is None:
        return body_of(model)(input_ids=input_ids, use_cache=False).last_hidden_state[0]
    return model(input_ids=input_ids, use_cache=False).logits[0]


@dataclass(frozen=True)
class StockHead:
    """What `head` gives, but from the model's own logits, to which it has applied any scale or cap."""

    head: LanguageHead

    def __call__(self, model: Any, logits: Tensor, labels: Tensor, *readouts: Readout) -> dict[str, Tensor]:
        sizes = [rows.stop - rows.start for rows in self.head.chunks(logits)] or [0]
        parts = []
        start = 0
        for chunk in logits[:, : self.head.rule.rows].split(sizes):
            rows = slice(start, start + len(chunk))
            parts.append(checkpoint(self._outputs, chunk, labels[rows], rows, readouts, use_reentrant=False))
            start = rows.stop
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _outputs(self, logits: Tensor, labels: Tensor, rows: slice, readouts: tuple[Readout, ...]) -> dict[str, Tensor]:
        rule = LogitRule(self.head.rule.vocabulary)
        log_probs = rule.logits(logits, self.head.temperature).log_softmax(1)
        probabilities = log_probs.exp()
        outputs = {
            "log_probs": log_probs.gather(1, labels[:, None])[:, 0],
            "entropy": -(probabilities * log_probs).sum(1),
        }
        if self.head.squares and not torch.is_grad_enabled():
            outputs["sum_pi_squared"] = probabilities.square().sum(1)
        for readout in readouts:
            reading = readout(logits, rows, rule, self.head.temperature)
            outputs.update(zip(readout.names, reading.unbind(1), strict=True))
        return outputs


def head_for(model: Any, head: Any) -> Any:
    return StockHead(head) if runs_stock(model) and isinstance(head, LanguageHead) else head
