"""The Triton kernels against their plain twins."""

import torch

from support.models import tiny
from verl_like.models import heads
from verl_like.models.attention import IMPLEMENTATION, AttentionRule, Segments
from verl_like.models.heads import LogitRule
from verl_like.models.plain import plain_model
from verl_like.rollout.native.bundles import Bundles, find_bundles
from verl_like.rollout.native.fusion import fuse_projections
from verl_like.rollout.native.paged_attention import gathering_attention
from verl_like.rollout.native.sampler import draw


def check_split_kv(device, dtype=torch.float32, tolerance=1e-5):
    from verl_like.rollout.native.kernels.split_kv import split_kv_attention

    torch.manual_seed(0)
    for lengths, dim, scoring in [
        ([0, 63, 64, 300], 32, AttentionRule(0.2, None, None)),
        ([5, 200], 48, AttentionRule(0.3, 70, 2.0)),
        ([300, 1, 64, 129, 255, 0, 190], 16, AttentionRule(0.2, None, None)),
        ([17, 100], 128, AttentionRule(0.1, None, None)),
    ]:
        rows, width = len(lengths), max(lengths) // 64 + 1
        query, key, value = torch.randn(rows, 10, dim, device=device).to(dtype).split([6, 2, 2], 1)
        cache = torch.randn(2, rows * width + 1, 2, 64, dim, device=device).to(dtype)
        places = (
            (1 + torch.randperm(rows * width, device=device)).view(rows, width).int(),
            torch.tensor(lengths, device=device),
        )
        plain_cache = cache.float().clone()
        expected = gathering_attention(query.float(), key.float(), value.float(), plain_cache, *places, scoring)
        found = split_kv_attention(query, key, value, cache, *places, scoring)
        torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=0)
        assert torch.equal(cache.float(), plain_cache)


def check_bundles(device, dtype=torch.float32, tolerance=1e-5):
    """Groups of one, of a few and of more than a bundle holds, with more heads than one program takes."""
    from verl_like.rollout.native.kernels.split_kv import split_kv_attention

    torch.manual_seed(0)
    for groups, query_heads, kv_heads, dim, scoring in [
        ([(1, 2), (3, 5), (2, 0), (2, 1)], 6, 2, 48, AttentionRule(0.2, None, 2.0)),
        ([(10, 2)], 12, 1, 64, AttentionRule(0.1, None, None)),
        ([(2, 3)], 2, 2, 32, AttentionRule(0.2, 70, None)),
    ]:
        prompt_pages = torch.tensor([pages for count, pages in groups for _ in range(count)])
        rows = len(prompt_pages)
        own_pages = (1 + torch.randperm(rows * 8)).view(rows, 8).int()
        first_rows = torch.tensor([count for count, _ in groups]).cumsum(0)[:-1].tolist()
        of_first = torch.cat([part[:1].expand_as(part) for part in own_pages.tensor_split(first_rows)])
        table = torch.where(torch.arange(8) < prompt_pages[:, None], of_first, own_pages)
        lengths = 64 * prompt_pages + torch.randint(140, (rows,)) * (torch.arange(rows) % 2)
        members, shared_pages = (torch.from_numpy(array).int() for array in find_bundles(table.numpy()))
        bundles = Bundles(torch.cat([members, torch.zeros_like(members)]).to(device), shared_pages.to(device))

        joined = torch.randn(rows, query_heads + 2 * kv_heads, dim, device=device).to(dtype)
        inputs = joined.split([query_heads, kv_heads, kv_heads], 1)
        cache = torch.randn(2, rows * 8 + 1, kv_heads, 64, dim, device=device).to(dtype)
        places = (table.to(device), lengths.to(device))
        expected = gathering_attention(*(part.float() for part in inputs), cache.float().clone(), *places, scoring)
        found = split_kv_attention(*inputs, cache, *places, scoring, bundles)
        torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=0)


def check_gate_product(device, dtype=torch.float32, tolerance=1e-4):
    from verl_like.models.gate_product import gate_product

    torch.manual_seed(0)
    for rows, width, inputs in [(2200, 136, 72), (5, 264, 128)]:
        hidden = torch.randn(rows, inputs, device=device).to(dtype)
        weight = (0.2 * torch.randn(2 * width, inputs, device=device)).to(dtype)
        gate, up = (hidden.double() @ weight.double().T).chunk(2, 1)
        found = gate_product(hidden, weight, keep=True)
        expected = [torch.nn.functional.silu(gate) * up, gate, up]
        torch.testing.assert_close([part.double() for part in found], expected, atol=1e-4, rtol=tolerance)
        assert torch.equal(gate_product(hidden, weight, keep=False)[0], found[0])


def check_fused_draw(device, rows=12):
    from verl_like.rollout.native.kernels.fused_draw import fused_draw

    torch.manual_seed(0)
    columns = [
        torch.randn(rows, 4500).bfloat16(),
        torch.rand(rows) + 0.3,
        torch.where(torch.rand(rows) < 0.5, -1e30, 1.0),
        torch.arange(rows) % 4 == 0,
        torch.randint(2**62, (rows,)),
        torch.randint(10**5, (rows,)),
    ]
    found = fused_draw(*(column.to(device) for column in columns), 4400)
    torch.testing.assert_close([tensor.cpu() for tensor in found], draw(*columns, 4400), atol=1e-5, rtol=0)


def check_sliced_product(device, dtype=torch.float32):
    from verl_like.rollout.native.kernels.projection import gated_product, sliced_product

    torch.manual_seed(0)
    for rows, outputs, inputs in [(1, 70, 96), (17, 128, 1200), (40, 1100, 256)]:
        hidden, weight = (torch.randn(count, inputs, device=device).to(dtype) for count in (rows, outputs))
        expected = hidden.double() @ weight.double().T
        torch.testing.assert_close(sliced_product(hidden, weight).sum(0).double(), expected, atol=1e-3, rtol=0)
        gate, up = expected.chunk(2, 1)
        found = gated_product(hidden, weight).double()
        torch.testing.assert_close(found, torch.nn.functional.silu(gate) * up, atol=1e-2, rtol=1e-2)


FUSED_FAMILIES = {
    "llama": {"rope_theta": 100.0, "head_dim": 48},
    "mistral": {"sliding_window": 3},
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3": {},
    "qwen3_moe": {"decoder_sparse_step": 2, "num_experts_per_tok": 4},  # all experts: rounding changes no route
}


@torch.no_grad()
def check_fused_blocks(device, family, dtype=torch.float32, tolerance=1e-4):
    """Against transformers' own blocks in float32."""
    from verl_like.rollout.native.fused_blocks import FusedBlocks, has_llama_blocks

    folder = tiny(family, **FUSED_FAMILIES[family])
    ids = torch.arange(10, 17)
    expected = plain_model(folder).model(ids[None]).last_hidden_state[0]
    model = plain_model(folder).to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    assert has_llama_blocks(model)
    fuse_projections(model)
    attend = Segments(torch.tensor([7]), torch.tensor([0]), torch.tensor([0]), torch.device(device))
    found = FusedBlocks(model, 16)(ids.to(device), torch.arange(7, device=device), attend)
    torch.testing.assert_close(found.float().cpu(), expected, atol=tolerance, rtol=0)


def check_training_block(device, family, dtype=torch.float32, tolerance=1e-4, tokens=37):
    """The output and every gradient, against transformers' own block in float32."""
    from verl_like.models import llama_training

    folder = tiny(family, **FUSED_FAMILIES[family])
    model = plain_model(folder).to(device)
    model.set_attn_implementation(IMPLEMENTATION)
    block = model.model.layers[1]
    torch.manual_seed(0)
    for parameter in block.parameters():  # norms of 1 and biases of 0 would hide mistakes
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    hidden, upstream = torch.randn(2, 1, tokens, model.config.hidden_size, device=device)
    positions = torch.arange(tokens, device=device)[None]
    attend = Segments(*torch.tensor([[20, tokens - 20], [0, 0], [0, 20]]), torch.device(device))

    def results(forward, dtype):
        block.to(dtype)
        states = hidden.to(dtype).detach().requires_grad_()
        output = forward(block, states, position_embeddings=model.model.rotary_emb(states, positions), attend=attend)
        return [output, *torch.autograd.grad(output, [states, *block.parameters()], upstream.to(dtype))]

    expected = results(type(block).forward, torch.float32)
    for ours, theirs in zip(results(llama_training.forward, dtype), expected, strict=True):
        error = float(((ours.float() - theirs).norm() / theirs.norm()).detach())
        assert error < tolerance, error


def check_head_kernels(device, dtype=torch.float32, tolerance=1e-5):
    from verl_like.models import head_kernels

    torch.manual_seed(0)
    for shift, rule in [(-200, LogitRule(9000)), (0, LogitRule(4100, 0.5, 2.0)), (0, LogitRule(60))]:
        raw = (3 * torch.randn(5, rule.rows) + shift).to(dtype)
        labels, upstream = torch.randint(60, (5,)), torch.randn(5, 2)
        statistics = heads._statistics(raw, labels, rule, 0.5)
        gradient = heads._raw_gradient(raw, labels, statistics, upstream, rule, 0.5)
        moved = [tensor.to(device) for tensor in (raw, labels, statistics, upstream)]
        torch.testing.assert_close(head_kernels.statistics(*moved[:2], rule, 0.5).cpu(), statistics, atol=1e-4, rtol=0)
        found = head_kernels.raw_gradient(*moved, rule, 0.5).cpu()
        torch.testing.assert_close(found, gradient, atol=tolerance, rtol=tolerance)


def check_tiled_attention(device, dtype=torch.float32, tolerance=1e-4):
    """Prompts and responses that end before, on and after the edges of tiles, and a prompt without a response."""
    from verl_like.models.tiled_attention import tile_tables, tiled_attention

    torch.manual_seed(0)
    for dim, lengths, prefix_starts, prefix_lengths in [
        (64, [70, 1, 130, 64, 3], [0, 0, 0, 0, 0], [0, 70, 70, 70, 0]),
        (128, [5, 128, 2, 263], [0, 0, 5, 5], [0, 0, 128, 128]),
    ]:
        layout = torch.tensor([lengths, prefix_starts, prefix_lengths])
        joined = torch.randn(sum(lengths), 8, dim).to(dtype)
        upstream = torch.randn(sum(lengths), 4, dim).to(dtype)
        plain = joined.float().requires_grad_()
        expected = Segments(*layout, torch.device("cpu"))(
            None, *plain.split([4, 2, 2], 1), AttentionRule(dim**-0.5, None, None)
        )
        moved = joined.to(device).detach().requires_grad_()
        tables = (table.to(device) for table in tile_tables(*layout))
        found, _ = tiled_attention(*moved.split([4, 2, 2], 1), *tables, dim**-0.5)
        expected.backward(upstream.float())
        found.backward(upstream.to(device))
        for ours, theirs in ((found, expected), (moved.grad, plain.grad)):
            errors = (ours.float().cpu() - theirs).norm(dim=2) / theirs.norm(dim=2).clamp(min=1)
            worst = float(errors.detach().max())
            assert worst < tolerance, worst
