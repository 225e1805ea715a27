"""The Triton kernels against their plain twins."""

import torch

from verl_like.models.attention import Scoring
from verl_like.rollout.native.paged_attention import gathering_attention
from verl_like.rollout.native.sampler import draw


def check_split_kv(device, dtype=torch.float32, tolerance=1e-5):
    from verl_like.rollout.native.split_kv import split_kv_attention

    torch.manual_seed(0)
    for lengths, dim, scoring in [
        ([0, 63, 64, 300], 32, Scoring(0.2, None, None)),
        ([5, 200], 48, Scoring(0.3, 70, 2.0)),
        ([17, 100], 128, Scoring(0.1, None, None)),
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


def check_fused_draw(device, rows=12):
    from verl_like.rollout.native.fused_draw import fused_draw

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
