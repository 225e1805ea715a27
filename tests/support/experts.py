"""The experts' kernels and functions against a plain loop over the routes."""

import torch
import torch.nn.functional as F

from support.batches import error_of


def random_routes(tokens, experts, k, device):
    """Uneven: the first expert is busy and the second one is idle."""
    scores = torch.randn(tokens, experts, device=device)
    scores[:, 0] += 2
    scores[:, 1] = -torch.inf
    weights, chosen = scores.softmax(1).topk(k)
    return chosen, weights


def plain_experts(hidden, chosen, weights, gate_up, down):
    output = torch.zeros_like(hidden)
    for expert in range(len(down)):
        tokens, slots = torch.where(chosen == expert)
        gate, up = F.linear(hidden[tokens], gate_up[expert]).chunk(2, 1)
        output = output.index_add(0, tokens, F.linear(F.silu(gate) * up, down[expert]) * weights[tokens, slots, None])
    return output


def random_layer(tokens, experts, k, hidden, width, device, dtype):
    """The arguments of `plain_experts` in float32, at values that `dtype` holds exactly."""
    torch.manual_seed(tokens)
    chosen, weights = random_routes(tokens, experts, k, device)
    states = torch.randn(tokens, hidden, device=device)
    gate_up = torch.randn(experts, 2 * width, hidden, device=device) / hidden**0.5
    down = torch.randn(experts, hidden, width, device=device) / width**0.5
    states, weights, gate_up, down = (tensor.to(dtype).float() for tensor in (states, weights, gate_up, down))
    return states, chosen, weights, gate_up, down


def check_expert_kernels(device, dtype=torch.float32, tolerance=1e-5, sizes=((1, 5, 2, 40, 24), (70, 3, 2, 64, 32))):
    from verl_like.models import expert_kernels

    for size in sizes:
        hidden, chosen, weights, gate_up, down = random_layer(*size, device, dtype)
        order, places, ends = expert_kernels.sorted_routes(chosen, len(down))
        assert torch.equal(order.long(), chosen.flatten().argsort(stable=True))
        assert torch.equal(places.long(), order.argsort())
        assert torch.equal(ends.long(), chosen.flatten().bincount(minlength=len(down)).cumsum(0))

        found = expert_kernels.gated_experts(
            hidden.to(dtype), chosen, weights.to(dtype), gate_up.to(dtype), down.to(dtype)
        )
        assert error_of(found.float().sum(0), plain_experts(hidden, chosen, weights, gate_up, down)) < tolerance

        rows = hidden[order // chosen.shape[1]]
        parts = zip(rows.tensor_split(ends[:-1].tolist()), down, strict=True)
        expected = torch.cat([part @ matrix for part, matrix in parts])
        for matrices in (down, down.mT.contiguous().mT):
            found = expert_kernels.grouped_product(rows.to(dtype), matrices.to(dtype), ends)
            assert error_of(found, expected) < tolerance


def check_top_experts(device):
    from verl_like.models.expert_kernels import top_experts

    torch.manual_seed(0)
    logits = torch.randn(2, 5, 12, device=device)
    expected_weights, expected = logits.sum(0).softmax(1).topk(3)
    chosen, weights = top_experts(logits, 3, False, torch.float32)
    assert torch.equal(chosen.long(), expected)
    torch.testing.assert_close(weights, expected_weights)
    _, weights = top_experts(logits, 3, True, torch.float32)
    torch.testing.assert_close(weights, expected_weights / expected_weights.sum(1, keepdim=True))
    chosen, _ = top_experts(logits * torch.nan, 3, True, torch.float32)
    assert 0 <= chosen.min() <= chosen.max() < 12


def experts_module(gate_up, down):
    """transformers' module, running our function."""
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    from verl_like.models.experts import use_grouped_products

    with torch.device("meta"):
        module = Qwen3MoeExperts(Qwen3MoeConfig(num_experts=len(down)))
    module.gate_up_proj = torch.nn.Parameter(gate_up.clone())
    module.down_proj = torch.nn.Parameter(down.clone())
    use_grouped_products(module)
    return module.to(down.device)


def largest_gradient_error(size, device, dtype):
    """Of the output and of every gradient, relative to the plain loop's."""
    hidden, chosen, weights, gate_up, down = random_layer(*size, device, dtype)
    upstream = torch.randn_like(hidden)
    module = experts_module(gate_up.to(dtype), down.to(dtype))
    inputs = [tensor.to(dtype).clone().requires_grad_() for tensor in (hidden, weights)]
    output = module(inputs[0], chosen, inputs[1])
    gradients = torch.autograd.grad(output, [*inputs, module.gate_up_proj, module.down_proj], upstream.to(dtype))
    assert not gradients[2][1].any()  # of the idle expert

    plain_inputs = [tensor.requires_grad_() for tensor in (hidden, weights, gate_up, down)]
    plain_output = plain_experts(hidden, chosen, weights, gate_up, down)
    plain_gradients = torch.autograd.grad(plain_output, plain_inputs, upstream)
    pairs = zip([output, *gradients], [plain_output, *plain_gradients], strict=True)
    return max(error_of(found, expected) for found, expected in pairs)
