"""vLLM's real scheduler with our bursts, around a stand-in device and a cache so small that requests are preempted."""

import copy
import random
import zlib
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from support.models import tiny
from support.workers import inside, start_actor, start_rollout

STOP, MAX_LENGTH, BLOCK, BLOCKS = 0, 90, 4, 45


def next_token(context):
    return zlib.crc32(bytes(context)) % 40


def plain_response(prompt, most):
    made = []
    while STOP not in made and len(made) < min(most, MAX_LENGTH - len(prompt)):
        made.append(next_token(prompt + made))
    return made


def done(value):
    future = Future()
    future.set_result(value)
    return future


class Device:
    """It reads each context from the cache blocks that it was given, so any wrong or missing block shows.

    Its rows come in a new order at each step, and a token's log-prob is minus its position.
    """

    def __init__(self, prompts):
        self.known, self.blocks, self.cache, self.steps = copy.deepcopy(prompts), {}, {}, 0

    def execute_model(self, scheduled, non_block):
        from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

        self.steps += 1
        for name in scheduled.finished_req_ids:
            del self.known[name]
        old = scheduled.scheduled_cached_reqs
        starts = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        for name, added in zip(old.req_ids, old.new_block_ids, strict=True):
            self.blocks[name] = ([] if name in old.resumed_req_ids else self.blocks[name]) + (added or [[]])[0]
        for new in scheduled.scheduled_new_reqs:
            self.blocks[new.req_id], starts[new.req_id] = list(new.block_ids[0]), new.num_computed_tokens
        counts = scheduled.num_scheduled_tokens
        places = {
            name: [(self.blocks[name][at // BLOCK], at % BLOCK) for at in range(starts[name] + counts[name])]
            for name in random.Random(self.steps).sample(list(counts), len(counts))
        }
        for name, own in places.items():
            self.cache.update(zip(own[starts[name] :], self.known[name][starts[name] : len(own)], strict=True))
        sampled = []
        for name, own in places.items():
            sampled.append([next_token([self.cache[place] for place in own])] * (len(own) == len(self.known[name])))
            self.known[name] += sampled[-1]
            assert len(self.known[name]) <= MAX_LENGTH
        positions = np.array([[len(own)] for own in places.values()]).reshape(-1, 1)
        rows, log_probs = (
            {name: row for row, name in enumerate(places)},
            LogprobsLists(positions, -positions, positions),
        )
        return done(ModelRunnerOutput(list(places), rows, sampled_token_ids=sampled, logprobs=log_probs))


def small_scheduler(core, v2):
    from vllm.v1.core.sched.scheduler import Scheduler

    config, cache = copy.copy(core.vllm_config), core.scheduler.kv_cache_config
    config.scheduler_config, config.model_config = copy.copy(config.scheduler_config), copy.copy(config.model_config)
    vars(config.scheduler_config).update(max_num_batched_tokens=32, enable_chunked_prefill=True)
    vars(config.model_config).update(max_model_len=MAX_LENGTH)
    groups = [replace(g, kv_cache_spec=replace(g.kv_cache_spec, block_size=BLOCK)) for g in cache.kv_cache_groups]
    cache = replace(cache, num_blocks=BLOCKS, kv_cache_groups=groups)
    scheduler = Scheduler(config, cache, core.structured_output_manager, BLOCK, BLOCK)
    scheduler.use_v2_model_runner = v2  # the runner of GPUs
    return scheduler


def generate(rank, prompts, limits, v2):
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher
    from vllm.v1.request import Request

    from verl_like.rollout.vllm.bursts import decode_in_bursts

    scheduler = small_scheduler(rank.roles["rollout"].engine._engine.engine_core.engine_core, v2)
    core = SimpleNamespace(scheduler=scheduler, model_executor=Device(prompts), batch_queue=None)
    decode_in_bursts(core)
    hasher, requests = get_request_block_hasher(BLOCK, sha256), []
    for name, ids in prompts.items():
        sampling = SamplingParams(max_tokens=limits[name], stop_token_ids=[STOP], logprobs=0)
        requests.append(Request(name, list(ids), sampling, None, block_hasher=hasher))
        scheduler.add_request(requests[-1])
    tokens, log_probs = {name: [] for name in prompts}, {name: [] for name in prompts}
    while scheduler.has_requests():
        for each in (each for sent in core.step_fn()[0].values() for each in sent.outputs):
            tokens[each.request_id] += each.new_token_ids
            log_probs[each.request_id] += each.new_logprobs.logprobs[:, 0].tolist()
    return SimpleNamespace(
        tokens=tokens,
        log_probs=log_probs,
        preemptions=sum(request.num_preemptions for request in requests),
        free_blocks=scheduler.kv_cache_manager.block_pool.get_num_free_blocks(),
        steps_per_pass=core.model_executor.steps / scheduler.current_step,
    )


def test_each_request_gives_its_plain_response(pool):
    ranks = pool(2, vllm=1)
    start_actor(ranks, tiny())
    start_rollout(ranks, name="vllm")
    for seed in range(10):
        draw = random.Random(seed)
        starts = [draw.choices(range(1, 40), k=draw.randint(1, 50)) for _ in range(6)]
        prompts = {str(index): draw.choice(starts) + [index] * (index % 2) for index in range(30)}
        limits = {name: draw.choice([1, 2, 17, 18, 60, 60, 60]) for name in prompts}
        expected = {name: plain_response(ids, limits[name]) for name, ids in prompts.items()}
        for v2 in (False, True):
            found, _ = inside(ranks, partial(generate, prompts=prompts, limits=limits, v2=v2))
            assert found.tokens == expected
            for name, ids in prompts.items():
                assert found.log_probs[name] == [-len(ids) - index for index in range(len(expected[name]))]
            assert found.preemptions > 0
            assert found.free_blocks == BLOCKS - 1  # vLLM keeps one block empty
            assert found.steps_per_pass > 2
