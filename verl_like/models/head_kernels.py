"""The language head's two passes over the logits, in Triton. Each reads them once. heads.py has their plain twins."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

AT_ONCE = 4096


def statistics(raw: Tensor, labels: Tensor, rule: Any, temperature: float) -> Tensor:
    result = raw.new_empty(len(raw), 4, dtype=torch.float32)
    _statistics[(len(raw),)](raw, labels, result, **_settings(raw, rule, temperature))
    return result


def raw_gradient(
    raw: Tensor, labels: Tensor, statistics: Tensor, upstream: Tensor, rule: Any, temperature: float
) -> Tensor:
    """Overwrites `raw`."""
    grid = (len(raw) * triton.cdiv(raw.shape[1], AT_ONCE),)
    _raw_gradient[grid](raw, labels, statistics, upstream, **_settings(raw, rule, temperature))
    return raw


def _settings(raw: Tensor, rule: Any, temperature: float) -> dict[str, Any]:
    return {
        "scale": float(rule.scale),
        "inverse_temperature": 1 / temperature,
        "SOFTCAP": rule.softcap or 0.0,
        "VOCABULARY": rule.vocabulary,
        "WIDTH": raw.shape[1],
        "AT_ONCE": AT_ONCE,
    }


@triton.jit
def _capped(raw, scale, SOFTCAP: tl.constexpr):
    logits = raw.to(tl.float32) * scale
    if SOFTCAP > 0:
        logits = SOFTCAP * (2 * tl.sigmoid(2 * logits / SOFTCAP) - 1)
    return logits


@triton.jit(do_not_specialize_on_alignment=["labels"])
def _statistics(
    raw, labels, result, scale, inverse_temperature,
    SOFTCAP: tl.constexpr, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """`total` sums exp(logit - top) and `moment` sums that times (logit - top), for the largest logit so far."""
    row = tl.program_id(0).to(tl.int64)
    own = raw + row * WIDTH
    top = _capped(tl.load(own), scale, SOFTCAP) * inverse_temperature
    total = tl.zeros([AT_ONCE], tl.float32)
    moment = tl.zeros([AT_ONCE], tl.float32)
    for start in range(0, VOCABULARY, AT_ONCE):
        ids = start + tl.arange(0, AT_ONCE)
        logits = _capped(tl.load(own + ids, ids < WIDTH, 0.0), scale, SOFTCAP) * inverse_temperature
        logits = tl.where(ids < VOCABULARY, logits, -1e30)
        new_top = tl.maximum(top, tl.max(logits, 0))
        fading = tl.exp(top - new_top)
        weights = tl.exp(logits - new_top)
        moment = (moment + total * (top - new_top)) * fading + weights * (logits - new_top)
        total = total * fading + weights
        top = new_top
    mass = tl.sum(total, 0)
    log_mass = tl.log(mass)
    label = tl.load(labels + row)
    chosen = _capped(tl.load(own + label, label < VOCABULARY, 0.0), scale, SOFTCAP) * inverse_temperature
    chosen = tl.where(label < VOCABULARY, chosen, -1e30)
    tl.store(result + 4 * row, tl.minimum(chosen - top - log_mass, 0.0, propagate_nan=tl.PropagateNan.ALL))
    tl.store(result + 4 * row + 1, log_mass - tl.sum(moment, 0) / mass)
    tl.store(result + 4 * row + 2, top)
    tl.store(result + 4 * row + 3, log_mass)


@triton.jit(do_not_specialize_on_alignment=["labels", "upstream"])
def _raw_gradient(
    raw, labels, statistics, upstream, scale, inverse_temperature,
    SOFTCAP: tl.constexpr, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    PIECES: tl.constexpr = (WIDTH + AT_ONCE - 1) // AT_ONCE
    row = (tl.program_id(0) // PIECES).to(tl.int64)
    ids = tl.program_id(0) % PIECES * AT_ONCE + tl.arange(0, AT_ONCE)
    entropy = tl.load(statistics + 4 * row + 1)
    top = tl.load(statistics + 4 * row + 2)
    log_mass = tl.load(statistics + 4 * row + 3)
    for_log_prob = tl.load(upstream + 2 * row)
    for_entropy = tl.load(upstream + 2 * row + 1)
    capped = _capped(tl.load(raw + row * WIDTH + ids, ids < WIDTH, 0.0), scale, SOFTCAP)
    log_p = capped * inverse_temperature - top - log_mass
    gradient = -tl.exp(log_p) * (for_log_prob + for_entropy * (log_p + entropy))
    gradient += tl.where(ids == tl.load(labels + row), for_log_prob, 0.0)
    if SOFTCAP > 0:
        gradient *= 1 - (capped / SOFTCAP) * (capped / SOFTCAP)
    gradient = tl.where(ids < VOCABULARY, gradient * (scale * inverse_temperature), 0.0)
    tl.store(raw + row * WIDTH + ids, gradient, ids < WIDTH)
