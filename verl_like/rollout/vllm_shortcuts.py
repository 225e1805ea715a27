"""Shortcuts through vLLM's scheduler, whose Python for every request at every token sets the pace of a large batch.

Most tokens need no new cache block, and end nothing. Those skip the allocator and the output processor; all others take
vLLM's own path. This relies on the scheduler's inner workings, so any other version of vLLM is left as it is.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import vllm
from vllm.v1.request import RequestStatus

CHECKED_VERSION = (0, 24)
RUNNING = RequestStatus.RUNNING


def add_shortcuts(scheduler: Any, stop_ids: Collection[int]) -> None:
    """Requests must end only on `stop_ids` or at their `max_tokens`, and report only their final output."""
    if vllm.__version_tuple__[:2] != CHECKED_VERSION:
        return
    if scheduler.vllm_config.speculative_config or scheduler.connector:  # they allocate ahead
        return
    shortcuts = _Shortcuts(scheduler, stop_ids)
    scheduler.kv_cache_manager.allocate_slots = shortcuts.allocate_slots
    scheduler.update_from_output = shortcuts.update_from_output


class _Shortcuts:
    def __init__(self, scheduler: Any, stop_ids: Collection[int]) -> None:
        cache = scheduler.kv_cache_manager
        self._allocate_slots, self._update_from_output = cache.allocate_slots, scheduler.update_from_output
        self._block = math.gcd(*(manager.block_size for manager in cache.coordinator.single_type_managers))
        self._no_blocks, self._requests = cache.empty_kv_cache_blocks, scheduler.requests
        self._stop_ids = frozenset(stop_ids)

    def allocate_slots(self, request: Any, tokens: int, *arguments: Any, **keywords: Any) -> Any:
        if tokens == 1 and request.status is RUNNING and request.num_computed_tokens % self._block:
            return self._no_blocks
        return self._allocate_slots(request, tokens, *arguments, **keywords)

    def update_from_output(self, scheduled: Any, sampled: Any) -> Any:
        others, held_back, tokens, rows = {}, {}, sampled.sampled_token_ids, sampled.req_id_to_index
        for name, count in scheduled.num_scheduled_tokens.items():
            request = self._requests.get(name)
            if request is not None and request.sampling_params.logprobs is None:
                if tokens and self._goes_on(request, tokens[rows[name]]):
                    continue
                held_back[name] = request
            others[name] = count
        by_client = self._update_from_output(replace(scheduled, num_scheduled_tokens=others), sampled)
        for outputs in by_client.values():
            outputs.outputs = [each for each in outputs.outputs if each.finished or each.request_id not in held_back]
            for each in outputs.outputs:
                if each.request_id in held_back:  # its only output has all of its tokens
                    each.new_token_ids = list(held_back[each.request_id].output_token_ids)
        return by_client

    def _goes_on(self, request: Any, tokens: list[int]) -> bool:
        """Takes the token, if it is neither a response's first nor its last, and nothing else is due."""
        in_the_middle = 0 < request.num_output_tokens < request.max_tokens - 1
        if not in_the_middle or len(tokens) != 1 or tokens[0] in self._stop_ids:
            return False
        if request.status is not RUNNING or request.async_tokens_to_discard or request.mm_features:
            return False
        request.append_output_token_ids(tokens[0])
        if request.num_output_placeholders:  # the scheduler runs a step ahead of the device
            request.num_output_placeholders -= 1
        return True
