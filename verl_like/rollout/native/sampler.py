"""Sampling with noise that is a function of a request's seed and the token's position, and of nothing else.

The draw has two levels: a Gumbel draw among blocks of logits, by their log-sum-exp, and another within that block.
This is exact, and needs noise for a few hundred entries, not for the whole vocabulary.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_like.models.compilation import compile_rows
from verl_like.models.heads import NEVER, ROW_BLOCK, LogitRule
from verl_like.rollout.native.adjustments import Adjustments

WORD = 2**32 - 1
LOWEST_LOG_RATIO = -32.0  # of a token that top-p keeps, to the likeliest
BISECTIONS = 24


class Cut(NamedTuple):
    """What tokens are drawn from: the ids whose score, over the row's temperature, is at least the row's floor."""

    scores: Tensor
    temperature: Tensor
    floor: Tensor


class Sampler:
    def __init__(self, rule: LogitRule, compile: bool) -> None:
        self._rule = rule
        self._compile = compile

    def cut(self, raw: Tensor, rows: dict[str, Tensor], most_k: int, uses_top_p: bool) -> Cut:
        """For each row of the output layer's `raw` result.

        `most_k` is at least the largest top-k among the rows; with 0, and without `uses_top_p`, no floor is looked for.
        """
        rule = self._rule
        scores = raw
        greedy = rows["temperature"] == 0
        temperature = torch.where(greedy, 1, rows["temperature"])
        floor = torch.full_like(temperature, NEVER)
        if most_k or uses_top_p or rule.softcap or rule.scale != 1:
            tempered = compile_rows(_tempered) if self._compile else _tempered
            scores = tempered(raw, temperature, rule)
            temperature = torch.ones_like(temperature)
        if most_k:
            floor = _top_k_floor(scores, floor, rows["top_k"], most_k)
        if uses_top_p:
            mass_from = compile_rows(_mass_from) if self._compile else _mass_from
            floor = _top_p_floor(scores, floor, rows["top_p"], mass_from)
        return Cut(scores, temperature, floor)

    def adjusted_cut(
        self, raw: Tensor, rows: dict[str, Tensor], most_k: int, uses_top_p: bool, adjustments: Adjustments
    ) -> Cut:
        """The same, with min-p and the repetition penalty."""
        greedy = rows["temperature"] == 0
        temperature = torch.where(greedy, 1, rows["temperature"])
        logits = self._rule.capped(raw[:, : self._rule.vocabulary])
        scores = adjustments.penalised(logits) / temperature[:, None]
        floor = torch.full_like(temperature, NEVER)
        if most_k:
            floor = _top_k_floor(scores, floor, rows["top_k"], most_k)
        floor = torch.maximum(floor, adjustments.floor(scores))
        if uses_top_p:
            floor = _top_p_floor(scores, floor, rows["top_p"], _mass_from)
        return Cut(scores, torch.ones_like(temperature), floor)

    def kept(self, cut: Cut, width: int) -> Tensor:
        """[rows, at most `width`]: the likeliest ids, and -1 for those below the floor. The cut must have a top-k."""
        scores = cut.scores[:, : self._rule.vocabulary]
        best = scores.topk(min(width, scores.shape[1]))
        return torch.where(best.values >= cut.floor[:, None], best.indices, -1).int()

    def draw(self, cut: Cut, rows: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Each row's token, and its log-probability."""
        scores, temperature, floor = cut
        greedy = rows["temperature"] == 0
        if not scores.is_cuda:
            return draw(scores, temperature, floor, greedy, rows["seed"], rows["length"], self._rule.vocabulary)
        from verl_like.rollout.native.kernels.fused_draw import fused_draw

        return fused_draw(scores, temperature, floor, greedy, rows["seed"], rows["length"], self._rule.vocabulary)


def _top_k_floor(logits: Tensor, floor: Tensor, top_k: Tensor, most_k: int) -> Tensor:
    best = logits.topk(min(most_k, logits.shape[1])).values
    kth = best.gather(1, (top_k - 1).clamp(0, best.shape[1] - 1)[:, None])[:, 0]
    return torch.where(top_k > 0, kth, floor)


def _top_p_floor(logits: Tensor, floor: Tensor, top_p: Tensor, mass_from: Callable[..., Tensor]) -> Tensor:
    """The highest floor that leaves at least `top_p` of the probability. Bisection is faster than sorting."""
    top = logits.amax(1)
    wanted = top_p * mass_from(logits, top, floor)
    low = torch.full_like(top, LOWEST_LOG_RATIO)
    for halving in range(BISECTIONS + 1):
        higher = low - LOWEST_LOG_RATIO / 2**halving
        low = torch.where(mass_from(logits, top, top + higher) >= wanted, higher, low)
    return torch.where(top_p < 1, torch.maximum(top + low, floor), floor)


def _tempered(raw: Tensor, temperature: Tensor, rule: LogitRule) -> Tensor:
    return rule.logits(raw, temperature[:, None])


def _mass_from(logits: Tensor, top: Tensor, floor: Tensor) -> Tensor:
    return torch.where(logits >= floor[:, None], (logits - top[:, None]).exp(), 0).sum(1)


def draw(
    scores: Tensor, temperature: Tensor, floor: Tensor, greedy: Tensor, seed: Tensor, position: Tensor, vocabulary: int
) -> tuple[Tensor, Tensor]:
    """Among the ids whose tempered score is at least the row's `floor`."""
    logits = scores[:, :vocabulary].float() / temperature[:, None]
    logits = torch.where(logits >= floor[:, None], logits, NEVER)
    blocks = F.pad(logits, (0, -logits.shape[1] % ROW_BLOCK), value=NEVER).unflatten(1, (-1, ROW_BLOCK))
    tops = blocks.amax(2)
    masses = tops + (blocks - tops[:, :, None]).exp().sum(2).log()
    sampled = ~greedy[:, None]

    block_noise = _gumbel(seed, position, ROW_BLOCK, masses.shape[1])
    block = torch.where(sampled, masses + block_noise, tops).argmax(1)

    inner = blocks.gather(1, block[:, None, None].expand(-1, 1, ROW_BLOCK))[:, 0]
    inner_noise = _gumbel(seed, position, 0, ROW_BLOCK)
    choice = torch.where(sampled, inner + inner_noise, inner).argmax(1)

    tokens = block * ROW_BLOCK + choice
    log_probs = inner.gather(1, choice[:, None])[:, 0] - masses.logsumexp(1)
    return tokens, log_probs


def _gumbel(seed: Tensor, position: Tensor, first: int, count: int) -> Tensor:
    """[rows, count]: entries `first` and up of each row's stream at this position."""
    start = _scrambled((seed & WORD) ^ _scrambled(position))[:, None]
    salt = _scrambled(((seed >> 32) + position) & WORD)[:, None]
    bits = _scrambled(_scrambled((start + torch.arange(first, first + count, device=seed.device)) & WORD) ^ salt)
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def _scrambled(word: Tensor) -> Tensor:
    """A permutation of 32-bit words, computed in int64 without overflow."""
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        word = ((word ^ (word >> 15)) * multiplier) & WORD
    return word ^ (word >> 15)
