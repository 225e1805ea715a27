"""vLLM's real schedulers with our shortcuts, around a stand-in device. On a CPU, vLLM never schedules a step ahead."""

import copy
import random
import zlib
from collections import deque
from dataclasses import replace
from functools import partial

from support.models import tiny
from support.workers import inside, start_actor, start_rollout

STOP, MOST_TOKENS, BLOCK, BLOCKS = 0, 60, 4, 60


def next_token(context):
    return zlib.crc32(bytes(context)) % 40


def plain_response(prompt):
    made = []
    while STOP not in made and len(made) < MOST_TOKENS:
        made.append(next_token(prompt + made))
    return made


class Device:
    """It reads each context from the cache blocks that it was given, so any wrong or missing block shows."""

    def __init__(self, prompts):
        self.known, self.blocks, self.cache = copy.deepcopy(prompts), {}, {}

    def run(self, scheduled):
        from vllm.v1.outputs import ModelRunnerOutput

        old = scheduled.scheduled_cached_reqs
        starts = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        for name, added in zip(old.req_ids, old.new_block_ids, strict=True):
            self.blocks[name] = ([] if name in old.resumed_req_ids else self.blocks[name]) + (added or [[]])[0]
        for new in scheduled.scheduled_new_reqs:
            self.blocks[new.req_id], starts[new.req_id] = list(new.block_ids[0]), new.num_computed_tokens
        places = {
            name: [(self.blocks[name][at // BLOCK], at % BLOCK) for at in range(starts[name] + count)]
            for name, count in scheduled.num_scheduled_tokens.items()
        }
        for name, own in places.items():
            self.cache.update(zip(own[starts[name] :], self.known[name][starts[name] : len(own)], strict=True))
        sampled = []
        for name, own in places.items():
            sampled.append([next_token([self.cache[place] for place in own])] * (len(own) == len(self.known[name])))
            self.known[name] += sampled[-1]
        rows = {name: row for row, name in enumerate(places)}
        return ModelRunnerOutput(req_ids=list(places), req_id_to_index=rows, sampled_token_ids=sampled)


def small_scheduler(core, ahead):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler, Scheduler

    config, cache = copy.copy(core.vllm_config), core.scheduler.kv_cache_config
    config.scheduler_config = copy.copy(config.scheduler_config)
    vars(config.scheduler_config).update(max_num_batched_tokens=32, enable_chunked_prefill=True, async_scheduling=ahead)
    groups = [replace(g, kv_cache_spec=replace(g.kv_cache_spec, block_size=BLOCK)) for g in cache.kv_cache_groups]
    cache = replace(cache, num_blocks=BLOCKS, kv_cache_groups=groups)
    scheduler = (AsyncScheduler if ahead else Scheduler)(config, cache, core.structured_output_manager, BLOCK, BLOCK)
    scheduler.use_v2_model_runner = ahead
    return scheduler


def schedule(rank, prompts, ahead):
    """The outputs, how often a request was preempted, and the blocks that are free at the end."""
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher
    from vllm.v1.request import Request

    from verl_like.rollout.vllm_shortcuts import add_shortcuts

    scheduler = small_scheduler(rank.roles["rollout"].engine._engine.engine_core.engine_core, ahead)
    add_shortcuts(scheduler, [STOP])
    sampling, hasher = (
        SamplingParams(max_tokens=MOST_TOKENS, stop_token_ids=[STOP]),
        get_request_block_hasher(BLOCK, sha256),
    )
    requests = [Request(name, list(ids), sampling, None, block_hasher=hasher) for name, ids in prompts.items()]
    for request in requests:
        scheduler.add_request(request)
    device, launched, outputs = Device(prompts), deque(), []
    while scheduler.has_requests() or launched:
        if scheduler.has_requests():
            launched.append((scheduled := scheduler.schedule(), device.run(scheduled)))
        if len(launched) > ahead or not scheduler.has_requests():
            outputs += [
                each for sent in scheduler.update_from_output(*launched.popleft()).values() for each in sent.outputs
            ]
    free = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    return [(each.request_id, each.new_token_ids) for each in outputs], sum(r.num_preemptions for r in requests), free


def test_each_request_gives_its_plain_response_in_one_output(pool):
    ranks = pool(2, vllm=1)
    start_actor(ranks, tiny())
    start_rollout(ranks, name="vllm")
    for seed in range(10):
        draw = random.Random(seed)
        starts = [draw.choices(range(1, 40), k=draw.randint(1, 50)) for _ in range(6)]
        prompts = {str(index): draw.choice(starts) + [index] * (index % 2) for index in range(30)}
        for ahead in (False, True):
            (outputs, preemptions, free), _ = inside(ranks, partial(schedule, prompts=prompts, ahead=ahead))
            assert sorted(outputs) == sorted((name, plain_response(ids)) for name, ids in prompts.items())
            assert preemptions > 0
            assert free == BLOCKS - 1  # vLLM keeps one block empty
