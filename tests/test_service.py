"""The rollout service and its two kinds of batches, over simulated engines."""

import random
from dataclasses import asdict, replace

import numpy as np
import pytest

from scripts.simulate_modes import MODES, Simulation, settings_for
from scripts.simulated_engines import Costs, SimulatedEngine, SimulatedEngines, length_of
from verl_like.agents.episode import Call, Episode
from verl_like.config import load_config
from verl_like.data.order import Order, Position
from verl_like.rollout.messages import Drawn, Instruction, Report, VersionSpan
from verl_like.sampling.groups import GroupMaker, Purpose
from verl_like.sampling.stored_queue import StoredGroup, StoredQueue
from verl_like.workers.serving import Inbox

COSTS = Costs(rows=6, mean_length=300, tick_seconds=0.1)
ROWS = 23
SECONDS_PER_TOKEN = 3e-4
THRESHOLD = "trainer.v1.sampler.max_off_policy_threshold"
SMALL = {"actor_rollout_ref.rollout.n": 2, "data.max_response_length": 2000}


class FailingEngines(SimulatedEngines):
    """Now and then, one loses all that it has."""

    draw = random.Random(0)

    def tick(self):
        super().tick()
        if self.draw.random() < 0.02:
            index = self.draw.randrange(self.count)
            self.engines[index] = SimulatedEngine(COSTS, self.engines[index].version, report=Report(lost=True))


def simulation(mode, changes=None, steps=12, engines=3, kind=SimulatedEngines):
    config = load_config(settings_for(mode, 4, steps) | SMALL | (changes or {}))
    return Simulation(config, kind(engines, mode != "separate_async", COSTS), COSTS, ROWS)


def rows_of(batches):
    return [group.id % ROWS for taken in batches for group in taken.groups]


def first_rows(count):
    """The slow, obvious order: whole batches of each epoch."""
    order = Order(ROWS, 1, True)
    position = Position()
    rows = []
    while len(rows) < count:
        batch, position = order.take(position, 4)
        rows += batch
    return rows


def assert_whole(batches):
    for taken in batches:
        for group in taken.groups:
            for response, sample in zip(group.responses, group.samples, strict=True):
                length = length_of(response.request, COSTS.mean_length)
                assert len(sample.completion.token_ids) == sum(span.tokens for span in sample.versions) == length


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("mode", MODES[1:])
def test_each_prompt_is_trained_once_and_whole_and_within_the_bound(mode, seed):
    draw = random.Random(seed)
    threshold = draw.choice([1, 2, 3, 4, 8, None])
    changes = {
        THRESHOLD: threshold,
        f"trainer.v1.{mode}.num_warmup_batches": draw.choice([None, 0, 0.5, 1, 5]),
        "actor_rollout_ref.rollout.seed": seed,
    }
    kind = FailingEngines if mode == "separate_async" else SimulatedEngines
    batches = list(simulation(mode, changes, engines=draw.randint(1, 4), kind=kind).steps(SECONDS_PER_TOKEN))
    assert sorted(rows_of(batches)) == sorted(first_rows(48))
    assert len({group.id for taken in batches for group in taken.groups}) == 48
    assert_whole(batches)
    for step, taken in enumerate(batches, 1):
        staleness = [step - 1 - span.version for sample in taken.samples for span in sample.versions]
        assert min(staleness) >= 0
        assert max(staleness) == taken.metrics["training/off_policy/trajectory_staleness_worst/max"] < (threshold or 99)


@pytest.mark.parametrize("mode", MODES[1:])
def test_long_responses_are_carried_over_several_versions_and_overtaken(mode):
    batches = list(simulation(mode).steps(SECONDS_PER_TOKEN))
    assert max(len(sample.versions) for taken in batches for sample in taken.samples) > 1
    assert rows_of(batches) != first_rows(48)


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("change", [{}, {"actor_rollout_ref.rollout.n": 3}], ids=["same", "other n"])
def test_a_run_that_resumes_after_every_step_trains_each_prompt_once(mode, change):
    batches = []
    progress = None
    for step in range(12):
        run = simulation(mode, change if step % 2 else {})
        run.progress = progress or run.progress
        batches.append(next(run.steps(SECONDS_PER_TOKEN)))
        progress = replace(run.progress, queue=run.batches.stored(run.progress))
    assert sorted(rows_of(batches)) == sorted(first_rows(48))
    assert_whole(batches)
    carried = sum(taken.metrics["training/off_policy/carried_token_share"] for taken in batches)
    assert (carried > 0) == (not change)


def test_an_episode_comes_back_from_a_stored_queue_as_it_was():
    failure = Call("user", "error", 0.5, True, "it broke")
    tokens = np.arange(4, dtype=np.int32)
    log_probs = np.array([-1, np.nan, np.nan, -2], np.float32)
    mask = ~np.isnan(log_probs)
    messages = [{"role": "tool", "content": "7"}]
    episode = Episode(3, tokens, log_probs, "stop", tokens[:2], mask, 4, 0.5, {"a": [1]}, [failure], messages, failure)
    drawn = Drawn(episode, (VersionSpan(1, 1), VersionSpan(2, 1)))
    queue = StoredQueue(Position(1, 2), [StoredGroup(9, Position(1, 1), 1, [None, drawn])], [2, 8])
    np.testing.assert_equal(asdict(StoredQueue.from_bytes(queue.to_bytes())), asdict(queue))
    assert StoredQueue.from_bytes(queue.to_bytes()).groups[0].responses[1].completion.broken_by == failure


def test_the_batch_of_a_dropped_step_stays_in_the_checkpoint():
    run = simulation("colocate_async")
    steps = run.steps(SECONDS_PER_TOKEN)
    first = next(steps)
    before = run.progress
    next(steps)
    resumed = simulation("colocate_async")
    resumed.progress = replace(before, queue=run.batches.stored(before))
    assert sorted(rows_of([first, *resumed.steps(SECONDS_PER_TOKEN)])) == sorted(first_rows(48))


@pytest.mark.parametrize("round_size", [2, 4, 9])
@pytest.mark.parametrize("engines", [1, 3])
def test_the_filter_refills_without_rounds_and_picks_what_rounds_would(round_size, engines):
    changes = {"algorithm.filter_groups.enable": True, "data.gen_batch_size": round_size}
    run = simulation("sync", changes, steps=5, engines=engines)
    maker = GroupMaker(run.config, None)
    position = Position()
    for step, taken in enumerate(run.steps(0), 1):
        survivors = []
        rounds = 0
        while len(survivors) < 4:
            rows, position = Order(ROWS, 1, True).take(position, round_size)
            for row in rows:
                group = maker.make(taken.groups[0].prompt, rounds * ROWS + row, Purpose.TRAINING, step)
                if len({length_of(response.request, COSTS.mean_length) % 2 for response in group.responses}) > 1:
                    survivors.append(group.id)
            rounds += 1
        assert [group.id for group in taken.groups] == survivors[:4]
        assert (taken.position, taken.metrics["train/num_gen_batches"]) == (position, rounds)
    assert not any(engine.running or engine.waiting for engine in run.engines.engines)


@pytest.mark.parametrize("mode", MODES[1:])
def test_an_asynchronous_filter_trains_every_group_that_it_keeps(mode):
    run = simulation(mode, {"algorithm.filter_groups.enable": True, THRESHOLD: 3})
    batches = list(run.steps(SECONDS_PER_TOKEN))
    trained = [group for taken in batches for group in taken.groups]
    assert all(len({sample.outcome.score for sample in group.samples}) == 2 for group in trained)
    rejected = sum(taken.metrics["train/filtered_groups"] for taken in batches)
    position = batches[-1].position
    assert rejected > 0
    assert len(trained) + rejected == position.epoch * 20 + position.offset
    assert max(taken.metrics["training/off_policy/trajectory_staleness_worst/max"] for taken in batches) <= 2


def test_no_engine_idles_while_another_has_a_queue():
    class Watched(SimulatedEngines):
        wasted_ticks = 0
        moved = 0

        def instruct(self, engine, instruction):
            self.moved += instruction.give_back
            super().instruct(engine, instruction)

        def tick(self):
            super().tick()
            if any(not engine.running and not engine.waiting for engine in self.engines):
                self.wasted_ticks += any(len(engine.waiting) > 1 for engine in self.engines)

    run = simulation("sync", {"data.train_batch_size": 23, "actor_rollout_ref.rollout.n": 4}, 3, kind=Watched)
    run.engines.engines[0].costs = replace(COSTS, seconds_per_position=10 * COSTS.seconds_per_position)
    assert_whole(list(run.steps(0)))
    assert run.engines.moved > 20
    assert run.engines.wasted_ticks == 0


def test_instructions_leave_the_inbox_in_order_and_a_pause_ends_them():
    inbox = Inbox()
    instructions = [Instruction(give_back=1), Instruction(pause=True), Instruction(give_back=2)]
    inbox.put(2, instructions[2])
    inbox.put(1, instructions[1])
    assert inbox.take(0) == []
    inbox.put(0, instructions[0])
    assert inbox.take(0) == instructions[:2]
    assert inbox.take(0) == instructions[2:]
