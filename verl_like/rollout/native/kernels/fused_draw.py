"""`sampler.draw` as two Triton kernels, which read the logits once. Both make the same noise."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_like.models.heads import ROW_BLOCK

BLOCKS_PER_PROGRAM = 32


def fused_draw(
    scores: Tensor, temperature: Tensor, floor: Tensor, greedy: Tensor, seed: Tensor, position: Tensor, vocabulary: int
) -> tuple[Tensor, Tensor]:
    rows = len(scores)
    blocks = triton.cdiv(vocabulary, ROW_BLOCK)
    tops, masses = scores.new_empty(2, rows, blocks, dtype=torch.float32)
    tokens = torch.empty_like(seed)
    log_probs = torch.empty_like(floor)
    given = scores, scores.stride(0), temperature, floor, tops, masses
    sizes = {"VOCABULARY": vocabulary, "BLOCKS": blocks, "BLOCK": ROW_BLOCK}
    _summarise[(rows, triton.cdiv(blocks, BLOCKS_PER_PROGRAM))](*given, **sizes, AT_ONCE=BLOCKS_PER_PROGRAM)
    _choose[(rows,)](*given, greedy, seed, position, tokens, log_probs, **sizes, AT_ONCE=triton.next_power_of_2(blocks))
    return tokens, log_probs


@triton.jit
def _logits(scores, stride, temperature, floor, row, ids, VOCABULARY: tl.constexpr):
    logits = tl.load(scores + row.to(tl.int64) * stride + ids, ids < VOCABULARY, 0.0).to(tl.float32)
    logits = logits / tl.load(temperature + row)
    return tl.where((ids < VOCABULARY) & (logits >= tl.load(floor + row)), logits, -1e30)


@triton.jit
def _summarise(
    scores, stride, temperature, floor, tops, masses,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    row, blocks = tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    logits = _logits(scores, stride, temperature, floor, row, ids, VOCABULARY)
    top = tl.max(logits, 1)
    tl.store(tops + row * BLOCKS + blocks, top, blocks < BLOCKS)
    tl.store(masses + row * BLOCKS + blocks, top + tl.log(tl.sum(tl.exp(logits - top[:, None]), 1)), blocks < BLOCKS)


@triton.jit
def _choose(
    scores, stride, temperature, floor, tops, masses, greedy, seeds, positions, tokens, log_probs,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    row, blocks, offsets = tl.program_id(0), tl.arange(0, AT_ONCE), tl.arange(0, BLOCK)
    seed, position, best_only = tl.load(seeds + row), tl.load(positions + row), tl.load(greedy + row)
    top = tl.load(tops + row * BLOCKS + blocks, blocks < BLOCKS, -1e30)
    mass = tl.load(masses + row * BLOCKS + blocks, blocks < BLOCKS, -1e30)
    block = tl.argmax(tl.where(best_only, top, mass + _gumbel(seed, position, BLOCK + blocks)), 0)
    inner = _logits(scores, stride, temperature, floor, row, block * BLOCK + offsets, VOCABULARY)
    choice = tl.argmax(tl.where(best_only, inner, inner + _gumbel(seed, position, offsets)), 0)
    largest = tl.max(mass, 0)
    chosen = tl.sum(tl.where(offsets == choice, inner, 0.0), 0)
    tl.store(tokens + row, tl.minimum(block * BLOCK + choice, VOCABULARY - 1))  # also when the logits are NaN
    tl.store(log_probs + row, chosen - largest - tl.log(tl.sum(tl.exp(mass - largest), 0)))


@triton.jit
def _gumbel(seed, position, entries):
    start = _scrambled((seed & 0xFFFFFFFF) ^ _scrambled(position))
    salt = _scrambled(((seed >> 32) + position) & 0xFFFFFFFF)
    bits = _scrambled(_scrambled((start + entries) & 0xFFFFFFFF) ^ salt)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) / 8388608.0))


@triton.jit
def _scrambled(word):
    word = ((word ^ (word >> 15)) * 0x21F0AAAD) & 0xFFFFFFFF
    word = ((word ^ (word >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return word ^ (word >> 15)
