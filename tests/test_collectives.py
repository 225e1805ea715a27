"""Ranks issue the same collectives whatever their data. conftest.py compares them after every test."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.batches import FULL_LOSS, assert_equal, random_batch, whole
from support.marks import slow_except
from support.models import VOCABULARY, tiny
from support.vision import loaded_prompts, mini_batch, tiny_vlm
from support.workers import AnyGroup, OpenActor, inside, start_actor
from verl_like.models.lora import Lora
from verl_like.models.source import ModelSource
from verl_like.planning.plan import ModelPlan

TARGETS = {
    "every layer": "all-linear",
    "only the tower": r".*visual.*",
    "the tower and the decoder's MLPs": r".*visual.*|.*down_proj",
    "only the deep stack": r".*deepstack.*",
}


def test_the_records_show_collectives_in_another_order(pool, collectives):
    ranks = pool(2)

    def crossed(rank):
        groups = [dist.group.WORLD, rank.neighbours(2)]
        if rank.index == 1:
            groups.reverse()
        for work in [dist.all_reduce(torch.ones(3), group=group, async_op=True) for group in groups]:
            work.wait()

    inside(ranks, crossed)
    (mismatch,) = collectives.mismatches()
    assert "allreduce" in mismatch
    assert "3 x torch.float32" in mismatch


def test_the_records_cover_an_update(pool, collectives):
    before = collectives.compared
    start_actor(pool(2), tiny(), sequence_parallel=2).update(whole(random_batch()), 1e-3)
    assert collectives.mismatches() == []
    units, layers = 3, 2
    assert collectives.compared - before >= 2 * units + 4 * layers  # FSDP's, and Ulysses' in both directions


def gradients_on(ranks, source, batch, **plan):
    with ranks.borrowed():
        plan = ModelPlan(shard_size=ranks.size, **plan)
        actor = AnyGroup(ranks, "actor", OpenActor, source, plan, FULL_LOSS, VOCABULARY, 1.0)
        actor.backward(batch)
        return actor.gradients()[0]


@pytest.mark.parametrize("sequence_parallel", [1, 2])
@pytest.mark.parametrize("targets", slow_except(TARGETS, "every layer", "the tower and the decoder's MLPs"))
def test_lora_on_a_vision_model_where_one_rank_has_no_image(pool, tmp_path, targets, sequence_parallel):
    model = tiny_vlm("qwen3_vl")
    source = ModelSource(str(model), lora=Lora(4, targets=TARGETS[targets]))
    batch = mini_batch(loaded_prompts(model, tmp_path, (1, 0)))
    expected = gradients_on(pool(1), source, batch)
    assert any(gradient.any() for name, gradient in expected.items() if "visual" in name)
    assert_equal(gradients_on(pool(2), source, batch, sequence_parallel=sequence_parallel), expected)


class RoutedMlp(nn.Module):
    """One module for each expert, as model code that comes with a checkpoint often has. An idle one is not called."""

    def __init__(self, mlp):
        super().__init__()
        self.experts = nn.ModuleList([mlp.gate_proj, mlp.up_proj])
        self.down_proj = mlp.down_proj

    def forward(self, hidden):
        return self.down_proj(self.experts[int(hidden.shape[1] > 10)](hidden))


def test_an_expert_that_only_some_ranks_use(pool):
    def gradient_norms(rank):
        from verl_like.models.blocks import arrange_blocks, blocks_of
        from verl_like.models.heads import language_head
        from verl_like.models.packed_model import PackedModel
        from verl_like.models.packing import pack
        from verl_like.parallel import fsdp

        model, plan = ModelSource(folder).skeleton(), ModelPlan(shard_size=2)
        for block in blocks_of(model):
            block.mlp = RoutedMlp(block.mlp)
        root = PackedModel(model, language_head(VOCABULARY, 1.0, False, False, model))
        arrange_blocks(model, plan)
        fsdp.shard(root, blocks_of(model), rank, plan)
        for parameter in model.parameters():
            nn.init.normal_(parameter.to_local(), std=0.1)
        batch = random_batch(prompt_lengths=[3 + 20 * rank.index], n=1, longest=3)
        root(pack(batch, rank.device))["log_probs"].sum().backward()
        return [float(expert.weight.grad.full_tensor().norm()) for expert in blocks_of(model)[0].mlp.experts]

    folder = str(tiny())
    norms, _ = inside(pool(2), gradient_norms)
    assert min(norms) > 0
