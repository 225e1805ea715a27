"""A delta layer's convolution and rule for one token of each row. A state is read once and written once."""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, so kernels have only its own.

import triton
import triton.language as tl
from torch import Tensor

from verl_like.models.delta_layer import DeltaInputs
from verl_like.models.delta_rule import NORM_EPSILON
from verl_like.rollout.native.pages import SCRATCH

VALUES_AT_ONCE = 16  # for one warp, which was the fastest on an H200
EPSILON = tl.constexpr(NORM_EPSILON)
PADDING = tl.constexpr(SCRATCH)


def step_in_place(inputs: DeltaInputs, states: Tensor, history: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    heads = inputs.heads
    output = inputs.mixed.new_empty(len(rows), heads.values, heads.value_dim)
    pieces = triton.cdiv(heads.value_dim, VALUES_AT_ONCE)
    _step[(pieces, heads.values, len(rows))](
        inputs.mixed, inputs.mixed.stride(0), inputs.weight, inputs.log_decay.contiguous(),
        inputs.strength.contiguous(), states, history, rows, lengths, output, heads.key_dim**-0.5,
        KEYS=heads.keys, KEY_DIM=heads.key_dim, PADDED_KEY_DIM=triton.next_power_of_2(heads.key_dim),
        VALUES=heads.values, VALUE_DIM=heads.value_dim, AT_ONCE=VALUES_AT_ONCE, TAPS=history.shape[1], num_warps=1,
    )  # fmt: skip
    return output


@triton.jit
def _convolved(mixed, weight, history, length, channel, inside, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """The activation, and the new input."""
    newest = tl.load(mixed + channel, inside, 0.0)
    sums = newest.to(tl.float32) * tl.load(weight + channel * TAPS + TAPS - 1, inside, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS - 1):
        older = tl.load(history + (length + 1 + tap) % TAPS * CHANNELS + channel, inside, 0.0)
        sums += older.to(tl.float32) * tl.load(weight + channel * TAPS + tap, inside, 0.0).to(tl.float32)
    return sums * tl.sigmoid(sums), newest


@triton.jit
def _step(
    mixed, mixed_row, weight, log_decay, strength, states, history, rows, lengths, output, scale,
    KEYS: tl.constexpr, KEY_DIM: tl.constexpr, PADDED_KEY_DIM: tl.constexpr, VALUES: tl.constexpr,
    VALUE_DIM: tl.constexpr, AT_ONCE: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """A program takes some channels of one value head."""
    CHANNELS: tl.constexpr = 2 * KEYS * KEY_DIM + VALUES * VALUE_DIM
    piece, head, index = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row = tl.load(rows + index)
    length = tl.load(lengths + index).to(tl.int32)
    key_channel = tl.arange(0, PADDED_KEY_DIM)
    value_channel = piece * AT_ONCE + tl.arange(0, AT_ONCE)
    in_key, in_value = key_channel < KEY_DIM, value_channel < VALUE_DIM
    output += (index * VALUES + head) * VALUE_DIM + value_channel
    if row == PADDING:
        tl.store(output, 0.0, in_value)
        return
    states += (row * VALUES + head) * VALUE_DIM * KEY_DIM + (value_channel[:, None] * KEY_DIM + key_channel[None, :])
    in_state = in_value[:, None] & in_key[None, :]
    state = tl.load(states, in_state, 0.0)

    mixed += index * mixed_row
    history += row * TAPS * CHANNELS
    of_query = head // (VALUES // KEYS) * KEY_DIM + key_channel
    of_key = KEYS * KEY_DIM + of_query
    of_value = 2 * KEYS * KEY_DIM + head * VALUE_DIM + value_channel
    query, query_input = _convolved(mixed, weight, history, length, of_query, in_key, CHANNELS, TAPS)
    key, key_input = _convolved(mixed, weight, history, length, of_key, in_key, CHANNELS, TAPS)
    value, value_input = _convolved(mixed, weight, history, length, of_value, in_value, CHANNELS, TAPS)
    kept = tl.exp(tl.load(log_decay + index * VALUES + head))
    own_strength = tl.load(strength + index * VALUES + head).to(tl.float32)
    query *= tl.rsqrt(tl.sum(query * query, 0) + EPSILON) * scale
    key *= tl.rsqrt(tl.sum(key * key, 0) + EPSILON)

    state *= kept
    change = own_strength * (value - tl.sum(state * key[None, :], 1))
    state += change[:, None] * key[None, :]
    tl.store(states, state, in_state)
    tl.store(output, tl.sum(state * query[None, :], 1), in_value)

    # The new inputs take the entry that no tap reaches any more, so other programs can still read the rest.
    history += length % TAPS * CHANNELS
    is_first = (piece == 0) & (head % (VALUES // KEYS) == 0)  # of the programs that share this key head
    tl.store(history + of_query, query_input, in_key & is_first)
    tl.store(history + of_key, key_input, in_key & is_first)
    tl.store(history + of_value, value_input, in_value)
