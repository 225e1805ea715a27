"""Ranks that raise, stall, crawl or die."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from support.batches import assert_equal, plain_update, random_batch, whole
from support.models import tiny
from support.workers import inside, start_actor
from verl_like.controller import ResourcePool
from verl_like.errors import InputError, OutOfMemory, WorkerError


def test_faults_name_the_role_the_rank_the_step_and_the_stuck_ranks(cluster):
    """One pool serves all three, in an order in which each leaves enough of it for the next."""

    def raises_on_rank_one(rank):
        if rank.index == 1:
            raise ValueError("a planted fault")
        dist.barrier()

    with ResourcePool("cpu", 1, 2) as ranks:
        pids = inside(ranks, lambda rank: os.getpid())
        ranks.stage, ranks.stall_timeout = "step 7", 3
        with pytest.raises(
            WorkerError, match=r"(?s)Rank 1 raised in inside.run \(step 7\).*a planted fault.*Rank 0: .*barrier"
        ):
            inside(ranks, raises_on_rank_one)
        calls = [host.call.remote("inside", "run", (lambda rank: None,), {}) for host in ranks.hosts]
        with pytest.raises(
            WorkerError, match=r"(?s)Stalled in inside.run \(step 7\).* 3 s.*Rank 0: .*raises_on_rank_one"
        ):
            ranks.gather(calls, "inside.run")
        os.kill(pids[1], signal.SIGKILL)
        calls = [host.call.remote("inside", "run", (lambda rank: None,), {}) for host in ranks.hosts]
        with pytest.raises(WorkerError, match=r"Rank 1 died in inside.run \(step 7\)"):
            ranks.gather(calls, "inside.run")


@pytest.mark.slow
def test_slow_work_that_progresses_is_no_stall(pool, monkeypatch):
    def crawl(rank):
        for _ in range(16 * rank.index):
            time.sleep(0.5)
            rank.tick()
        dist.barrier()
        return "done"

    ranks = pool(2)
    monkeypatch.setattr(ranks, "stall_timeout", 3)
    assert inside(ranks, crawl) == ["done"] * 2


@pytest.mark.parametrize("keep_gathered", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_one_rank_out_of_memory_starts_the_mini_batch_again_in_smaller_pieces(pool, phase, keep_gathered):
    def limit_memory(rank):
        rank.failures = 0

        def fail_when_large(hidden):
            if hidden.shape[1] > 40:
                rank.failures += 1
                raise torch.OutOfMemoryError

        def hook(module, inputs, output):
            fail_when_large(output) if phase == "forward" else output.register_hook(fail_when_large)

        rank.roles["actor"].model.model.model.layers[0].mlp.register_forward_hook(hook)

    ranks, batch = pool(1), whole(random_batch())
    actor = start_actor(ranks, tiny(), keep_gathered=keep_gathered)
    inside(ranks, limit_memory)
    actor.backward(batch)
    assert inside(ranks, lambda rank: rank.failures)[0] >= 1
    assert_equal(actor.gradients()[0], plain_update(tiny(), batch)[2])


def test_several_ranks_out_of_memory_stop_and_name_the_phase(pool):
    def no_memory(rank):
        def fail(*arguments):
            raise torch.OutOfMemoryError("CUDA out of memory")

        rank.roles["actor"].model.forward = fail

    ranks = pool(2)
    actor = start_actor(ranks, tiny())
    inside(ranks, no_memory)
    with pytest.raises(OutOfMemory, match=r"ran out of memory in actor\.update"):
        actor.update(whole(random_batch()), 0.0)


def test_a_non_finite_gradient_on_one_rank_changes_nothing_on_any(pool):
    def poison(rank):
        layer = rank.roles["actor"].model.model.model.layers[0].mlp
        factor = torch.nan if rank.index == 1 else 1.0
        layer.register_forward_hook(lambda module, inputs, output: output.register_hook(lambda g: g * factor) and None)

    ranks, batch = pool(2), whole(random_batch())
    actor = start_actor(ranks, tiny())
    actor.update(batch, 1e-3)
    before = actor.own_state()
    inside(ranks, poison)
    assert torch.tensor(actor.update(batch, 1e-3).shared["grad_norm"]).isnan()
    assert_equal(actor.own_state(), before, 0)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (("cuda", 1, 64), r"ask for 64 GPUs, and the cluster has \d on 1 node"),
        (("cpu", 2, 1), "2 nodes, and the cluster has 1"),
    ],
)
def test_asking_for_more_than_the_cluster_has_gives_both_numbers(cluster, layout, message):
    with pytest.raises(InputError, match=message):
        ResourcePool(*layout)
