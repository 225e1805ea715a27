"""The KL between the student and its teachers, as a readout of the student's language head.

A teacher's logits are never stored. Each piece of them is computed anew from the teacher's last hidden states.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from verl_like.algorithms.distillation import TOP_K_METRICS
from verl_like.config.distillation import DistillationLossConfig
from verl_like.models.compilation import compile_rows
from verl_like.models.heads import LogitRule

DEFAULT_TOP_K = 32


class OutputLayer(NamedTuple):
    """A teacher's, whole."""

    weight: Tensor
    bias: Tensor | None
    rule: LogitRule


class Run(NamedTuple):
    """Adjacent rows that have one teacher."""

    start: int
    stop: int
    layer: OutputLayer


class _Formula(NamedTuple):
    """All that the KL depends on, besides the two output layers' results."""

    student: LogitRule
    teacher: LogitRule
    temperature: float  # the student's
    mode: str
    top_k: int
    floor: float | None


@dataclass(frozen=True)
class TeacherKl:
    states: Tensor  # [rows, hidden]; a narrower teacher's come first in their rows
    runs: Sequence[Run]
    config: DistillationLossConfig
    compiled: bool = False

    @property
    def names(self) -> Sequence[str]:
        return ("teacher_kl", *TOP_K_METRICS) if self.config.loss_mode == "forward_kl_topk" else ("teacher_kl",)

    def __call__(self, raw: Tensor, rows: slice, rule: LogitRule, temperature: float) -> Tensor:
        config = self.config
        top_k = min(config.topk or DEFAULT_TOP_K, rule.vocabulary)
        evaluate: Callable[..., Tensor] = compile_rows(_evaluate) if self.compiled else _evaluate
        parts = []
        for run in self.runs:
            start = max(run.start, rows.start)
            stop = min(run.stop, rows.stop)
            if start >= stop:
                continue
            weight, bias, teacher_rule = run.layer
            teacher_raw = teacher_rule.project(self.states[start:stop, : weight.shape[1]], weight, bias)
            formula = _Formula(rule, teacher_rule, temperature, config.loss_mode, top_k, config.log_prob_min_clamp)
            parts.append(evaluate(raw[start - rows.start : stop - rows.start], teacher_raw, formula))
        return torch.cat(parts)


def _evaluate(student_raw: Tensor, teacher_raw: Tensor, formula: _Formula) -> Tensor:
    """[rows, names]. The output layers may differ in their spare rows."""
    vocabulary = formula.student.vocabulary
    student = formula.student.logits(student_raw[:, :vocabulary], formula.temperature).log_softmax(-1)
    teacher = formula.teacher.logits(teacher_raw[:, :vocabulary], 1.0).log_softmax(-1)
    if formula.mode == "forward_kl":
        return _kl(teacher, student)[:, None]
    if formula.mode == "reverse_kl":
        return _kl(student, teacher)[:, None]
    return _over_top_k(student, teacher, formula.top_k, formula.floor)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _over_top_k(student: Tensor, teacher: Tensor, top_k: int, floor: float | None) -> Tensor:
    """Neither side is renormalised, so the sum can be negative. It then counts as 0."""
    log_p, ids = teacher.topk(top_k, sorted=False)
    log_q = student.gather(1, ids)
    student_mass = log_q.detach().exp().sum(-1)
    teacher_mass = log_p.exp().sum(-1)
    own_ids = student.detach().topk(top_k, sorted=False).indices
    is_own = torch.zeros_like(student, dtype=torch.bool).scatter(1, own_ids, True)
    overlap = is_own.gather(1, ids).sum(-1) / top_k
    if floor is not None:
        log_p = log_p.clamp(min=floor)
        log_q = log_q.clamp(min=floor)
    kl = _kl(log_p, log_q).clamp(min=0)
    return torch.stack([kl, student_mass, teacher_mass, overlap], 1)
