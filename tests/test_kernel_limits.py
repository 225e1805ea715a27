"""The Triton kernels compile for GPUs that no test has run on, and fit their shared memory. This needs no GPU."""

import pytest
import torch

from verl_like.models.attention import AttentionRule
from verl_like.models.heads import LogitRule
from verl_like.models.tiled_attention import HEAD_DIMS, tile_tables, tiled_attention
from verl_like.rollout.native.bundles import Bundles

triton = pytest.importorskip("triton")

# Compute capability, multiprocessors, and the shared memory that one program can have, from NVIDIA's guides.
CARDS = {
    "T4": (75, 40, 64 * 1024),
    "A100": (80, 108, 163 * 1024),
    "L4": (89, 58, 99 * 1024),
    "H200": (90, 132, 227 * 1024),
}


@pytest.fixture
def compiled_for(monkeypatch):
    """`compiled_for(card)` makes each launch compile for that card and run nothing. It gives the list of results."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    from verl_like.rollout.native.kernels import launch

    def pretend(card):
        capability, multiprocessors, shared_bytes = CARDS[card]
        target, kernels = GPUTarget("cuda", capability, 32), []
        backend = make_backend(target)

        def compile_only(function, *arguments, grid, warmup, **keywords):
            bind = create_function_from_signature(function.signature, function.params, backend)
            options, signature, constants, attributes = function._pack_args(
                backend, keywords, *bind(*arguments, **keywords)
            )
            source = triton.compiler.ASTSource(function, signature, constants, attributes)
            kernels.append(triton.compile(source, target, options.__dict__))

        monkeypatch.setattr(JITFunction, "run", compile_only)
        monkeypatch.setattr(launch, "INTERPRETER", launch.Limits(capability // 10, multiprocessors, shared_bytes))
        launch.limits_of.cache_clear()
        return kernels

    yield pretend
    launch.limits_of.cache_clear()


def attend(dtype, dim):
    from verl_like.rollout.native.kernels.split_kv import split_kv_attention

    query, key, value = torch.zeros(2, 12, dim, dtype=dtype).split([8, 2, 2], 1)
    cache = torch.zeros(2, 3, 2, 64, dim, dtype=dtype)
    table, lengths = torch.zeros(2, 8, dtype=torch.int32), torch.zeros(2, dtype=torch.int64)
    for bundles in (None, Bundles(table[:1, :2], table[0, :2])):
        split_kv_attention(query, key, value, cache, table, lengths, AttentionRule(0.1, None, None), bundles)


def attend_in_tiles():
    tables = tile_tables(*torch.tensor([[5], [0], [0]]))
    for dim in HEAD_DIMS:
        query = torch.zeros(5, 4, dim, dtype=torch.bfloat16, requires_grad=True)
        tiled_attention(query, query, query, *tables, 0.1)[0].sum().backward()


def train_a_block(dtype):
    from verl_like.models import llama_kernels

    hidden = torch.zeros(5, 4096, dtype=dtype)
    llama_kernels.add_and_norm(hidden, hidden, hidden[0], 1e-6)
    llama_kernels.norm_gradients(hidden, hidden[0], 1e-6, hidden, hidden)
    llama_kernels.gated(hidden, hidden)
    llama_kernels.gate_gradients(hidden, hidden, hidden)
    heads = hidden.view(5, 32, 128)
    rotation = llama_kernels.Rotation(heads[:, 0], heads[:, 0], 1e-6)
    llama_kernels.rotate(heads, heads[0, 0], rotation)
    llama_kernels.rotation_gradients(heads, heads[0, 0], rotation, heads, heads)


def test_attention_fits_a_t4(compiled_for):
    kernels = compiled_for("T4")
    attend(torch.float32, 128)
    assert 0 < max(kernel.metadata.shared for kernel in kernels) <= CARDS["T4"][2]


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_and_fits(compiled_for, card):
    from support import delta_kernels
    from verl_like.models import expert_kernels, gate_product, head_kernels
    from verl_like.rollout.native.kernels import pointwise, projection

    kernels = compiled_for(card)
    dtype = torch.float32 if card == "T4" else torch.bfloat16  # as the planner chooses
    for dim in (64, 128, 256):
        attend(dtype, dim)
    for rows in (4, projection.MOST_ROWS):
        hidden, weight = torch.zeros(rows, 4096, dtype=dtype), torch.zeros(4096, dtype=dtype)
        sliced = projection.project(hidden, torch.zeros(4096, 4096, dtype=dtype))
        projection.project_gated(hidden, torch.zeros(28672, 4096, dtype=dtype))
    pointwise.add_and_norm(hidden, sliced, weight, 1e-6)
    pointwise.gated(hidden)
    labels = torch.zeros(rows, dtype=torch.int64)
    rule = pointwise.HeadRule(16, 8, weight, weight, weight, 1e-6, torch.zeros(8, 128, dtype=dtype))
    pointwise.rotated_heads(sliced, labels, rule)
    statistics = head_kernels.statistics(hidden, labels, LogitRule(4000, softcap=30.0), 1.0)
    head_kernels.raw_gradient(hidden, labels, statistics, torch.zeros(rows, 2), LogitRule(4000, softcap=30.0), 1.0)
    train_a_block(dtype)
    delta_kernels.launch_all(dtype)
    for tokens in (4, 32, 128, 1024):  # each has tiles of its own
        states, chosen = torch.zeros(tokens, 256, dtype=dtype), torch.zeros(tokens, 2, dtype=torch.int32)
        gate_up, down = torch.zeros(6, 256, 256, dtype=dtype), torch.zeros(6, 256, 128, dtype=dtype)
        expert_kernels.gated_experts(states, chosen, chosen.to(dtype), gate_up, down)
        expert_kernels.grouped_product(states.repeat(2, 1), down, torch.zeros(6, dtype=torch.int32))
    expert_kernels.top_experts(torch.zeros(8, 4, 128), 8, True, dtype)
    if card == "H200":
        attend_in_tiles()
        gate_product.gate_product(hidden, hidden, keep=True)
    assert len(kernels) >= 17
    assert max(kernel.metadata.shared for kernel in kernels) <= CARDS[card][2]
