"""The delta layers' kernels against their plain twins."""

import torch

from support.batches import error_of
from verl_like.models import delta_rule
from verl_like.models.attention import Segments
from verl_like.models.delta_layer import DeltaHeads, DeltaInputs
from verl_like.models.delta_layout import DeltaLayout, windows
from verl_like.rollout.native.states import plain_step

# A prompt's length and its responses'. Some are shorter than the convolution, and some end around a chunk's edge.
GROUPS = [(1, [5, 1]), (70, [2, 64, 131]), (3, []), (2, [65])]


def segments_of(groups, device="cpu"):
    rows = []
    start = 0
    for prompt, responses in groups:
        rows.append((prompt, 0, 0))
        rows += [(length, start, prompt) for length in responses]
        start += prompt + sum(responses)
    return Segments(*torch.tensor(rows).T, torch.device(device))


def random_inputs(heads, tokens, device="cpu", dtype=torch.float32, taps=4):
    channels = sum(heads.widths)
    tensors = [
        torch.randn(tokens, channels).to(dtype),
        (0.5 * torch.randn(channels, 1, taps)).to(dtype),
        -torch.rand(tokens, heads.values) * torch.logspace(-2, 1, heads.values),
        torch.rand(tokens, heads.values).to(dtype),
    ]
    return DeltaInputs(heads, *(tensor.to(device).requires_grad_() for tensor in tensors))


def in_float32(inputs):
    return DeltaInputs(inputs.heads, *(tensor.detach().float().requires_grad_() for tensor in inputs[1:]))


def check_convolution(device, dtype=torch.float32, tolerance=1e-5, heads=DeltaHeads(2, 24, 4, 40)):  # noqa: B008
    from verl_like.models.delta_convolution import convolve

    torch.manual_seed(0)
    for groups in (GROUPS, [(5, [4, 2])], [(4, [])]):
        layout = DeltaLayout(segments_of(groups, device), taps=4)
        inputs = random_inputs(heads, len(layout.places), device, dtype)
        plain = in_float32(inputs)
        found = convolve(inputs, layout)
        expected = delta_rule.convolved(windows(plain.mixed, layout.sources), plain.weight, heads)
        upstream = [torch.randn_like(part) for part in found]
        torch.autograd.backward(found, upstream)
        torch.autograd.backward(expected, [part.float() for part in upstream])
        pairs = [*zip(found, expected, strict=True), (inputs.weight.grad, plain.weight.grad)]
        pairs += zip(inputs.mixed.grad, plain.mixed.grad, strict=True)  # token by token
        worst = max(error_of(*pair) for pair in pairs)
        assert worst < tolerance, worst


@torch.no_grad()
def check_step(device, dtype=torch.float32, tolerance=1e-5, heads=DeltaHeads(2, 24, 4, 40)):  # noqa: B008
    from verl_like.rollout.native.kernels.delta_step import step_in_place

    torch.manual_seed(0)
    rows = torch.tensor([4, 2, 5, 0], device=device)  # the last is padding
    lengths = torch.tensor([0, 7, 1002, 0], device=device)
    states = torch.randn(6, heads.values, heads.value_dim, heads.key_dim, device=device)
    history = torch.randn(6, 4, sum(heads.widths), device=device).to(dtype)
    plain_states, plain_history = states.clone(), history.float().clone()
    for step in range(2):
        inputs = random_inputs(heads, len(rows), device, dtype)
        found = step_in_place(inputs, states, history, rows, lengths + step)
        expected = plain_step(in_float32(inputs), plain_states, plain_history, rows, lengths + step)
        assert error_of(found[:3], expected[:3]) < tolerance
        assert not found[3].any()
    assert error_of(states[1:], plain_states[1:]) < 1e-5
    assert torch.equal(history[1:].float(), plain_history[1:])


def launch_all(dtype):
    """At Qwen3.5-2B's widths, for a test that only compiles."""
    from verl_like.models.delta_convolution import convolve
    from verl_like.rollout.native.kernels.delta_step import step_in_place

    layout = DeltaLayout(segments_of([(2, [])]), taps=4)
    inputs = random_inputs(DeltaHeads(16, 128, 16, 128), 2, dtype=dtype)
    sum(part.sum() for part in convolve(inputs, layout)).backward()
    rows = torch.zeros(2, dtype=torch.int64)
    step_in_place(inputs, torch.zeros(1, 16, 128, 128), torch.zeros(1, 4, 6144, dtype=dtype), rows, rows)
