"""The ragged batch, and its way to the ranks and back."""

import pickle

import pytest
import torch

from support.batches import random_batch
from verl_like.dispatch import Output, by_tokens
from verl_like.sharded.micro_batches import micro_batches


def rows(batch):
    prompts = [batch.prompts()[group].tolist() for group in batch.groups]
    return list(
        zip(batch.ids.tolist(), prompts, [part.tolist() for part in batch.split(batch.advantages)], strict=True)
    )


@pytest.mark.parametrize("seed", range(5))
def test_selecting_and_joining_keep_each_row_whole(seed):
    batch = random_batch(seed)
    chosen = torch.rand(len(batch)) > 0.5
    assert rows(batch.select(chosen)) == [row for row, keep in zip(rows(batch), chosen, strict=True) if keep]
    assert sorted(rows(batch.select(chosen)) + rows(batch.select(~chosen))) == rows(batch)


@pytest.mark.parametrize("shares", [1, 2, 3, 20])
def test_results_come_back_in_the_order_of_the_tokens(shares):
    batch = random_batch()
    parts, gather = by_tokens("advantages")(batch, shares)
    assert all("old_log_probs" not in part for part in parts)
    joined = gather([Output({"echo": part.advantages}, {"samples": len(part)}, {}) for part in parts])
    assert torch.equal(joined.tokens["echo"], batch.advantages)
    assert joined.sums == {"samples": len(batch)}


def test_shares_are_balanced_and_carry_only_their_own_bytes():
    batch = random_batch(prompt_lengths=[50] * 64, n=4, longest=400)
    parts, _ = by_tokens()(batch, 8)
    loads = [part.num_tokens + len(part.prompt_ids) for part in parts]
    assert max(loads) < 1.1 * min(loads)
    assert len(pickle.dumps(parts[0])) < len(pickle.dumps(batch.keep(()))) / 5


@pytest.mark.parametrize("budget", [1, 25, 60, 1000])
def test_micro_batches_hold_each_sample_once_within_the_budget(budget):
    batch = random_batch()
    found = micro_batches(batch, budget, 4, 0.0)
    assert sorted(torch.cat(found).tolist()) == list(range(len(batch)))
    for micro in map(batch.select, found):
        assert len(micro) == 1 or (len(micro) <= 4 and micro.num_tokens + len(micro.prompt_ids) <= budget)
