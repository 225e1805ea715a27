"""Several decoding steps for each pass of vLLM's scheduler, whose Python per request would otherwise set the pace.

When all scheduled requests decode, the same batch is repeated, into cache blocks that were reserved for it. What a
request samples after its end is dropped. This relies on vLLM's inner workings, so other versions are left as they are.
"""

from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import vllm
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

from verl_like.rollout.vllm.private import replace_token_intake

SUPPORTED = vllm.__version_tuple__[:2] == (0, 24)
BURST = 16


def decode_in_bursts(core: Any) -> None:
    """Requests must end only on a stop id or at a length, and have no grammar."""
    scheduler = core.scheduler
    schedules_ahead = core.batch_queue is not None or scheduler.vllm_config.speculative_config or scheduler.connector
    reports_routes = scheduler.vllm_config.model_config.enable_return_routed_experts  # it takes them step by step
    if SUPPORTED and not schedules_ahead and not reports_routes:
        bursts = _Bursts(scheduler, core.model_executor)
        core.step_fn = bursts.step
        scheduler.num_lookahead_tokens = BURST - 1


class _Bursts:
    def __init__(self, scheduler: Any, executor: Any) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._take_one_by_one = replace_token_intake(scheduler, self.take_tokens)

    def step(self) -> tuple[dict[int, Any], bool]:
        if not self._scheduler.has_requests():
            return {}, False
        scheduled = self._scheduler.schedule()
        names = list(scheduled.num_scheduled_tokens)
        requests = [self._scheduler.requests[name] for name in names]
        steps = self._steps(scheduled, requests)
        launched = [self._launch(scheduled)]
        for step in range(1, steps):
            launched.append(self._launch(_repeated(scheduled, step)))
            launched[-2].result()  # the runner has buffers for two steps at a time
        outputs = [future.result() for future in launched]
        for request in requests:
            request.num_computed_tokens += steps - 1
        output = _joined(outputs, names) if steps > 1 else outputs[0]
        return self._scheduler.update_from_output(scheduled, output), bool(names)

    def take_tokens(self, request: Any, tokens: list[int]) -> tuple[list[int], bool]:
        """The tokens that count, and whether they end the request."""
        room = min(request.max_tokens - request.num_output_tokens, self._scheduler.max_model_len - request.num_tokens)
        if len(tokens) >= room or not request.sampling_params.all_stop_token_ids.isdisjoint(tokens):
            return self._take_one_by_one(request, tokens)
        request.append_output_token_ids(tokens)
        return tokens, False

    def _steps(self, scheduled: Any, requests: list[Any]) -> int:
        prefills = scheduled.scheduled_new_reqs or scheduled.total_num_scheduled_tokens > len(requests)
        if not requests or prefills or any(request.is_prefill_chunk for request in requests):
            return 1
        wanted = max(request.max_tokens - request.num_output_tokens for request in requests)
        room = self._scheduler.max_model_len - max(request.num_tokens for request in requests)
        return min(BURST, wanted, room)

    def _launch(self, scheduled: Any) -> Future[ModelRunnerOutput]:
        executed = self._executor.execute_model(scheduled, non_block=True)
        return executed if executed.result() is not None else self._executor.sample_tokens(None, non_block=True)


def _repeated(scheduled: Any, later: int) -> Any:
    """The same batch, some steps later. The runner has its blocks already, and knows what it sampled."""
    first = scheduled.scheduled_cached_reqs
    advanced = replace(
        first,
        resumed_req_ids=set(),
        new_block_ids=[None] * first.num_reqs,
        num_computed_tokens=[count + later for count in first.num_computed_tokens],
        num_output_tokens=[count + later for count in first.num_output_tokens],
    )
    return replace(
        scheduled,
        scheduled_cached_reqs=advanced,
        scheduled_encoder_inputs={},
        finished_req_ids=set(),
        preempted_req_ids=None,
        free_encoder_mm_hashes=[],
        new_block_ids_to_zero=None,
    )


def _joined(outputs: list[Any], names: list[str]) -> ModelRunnerOutput:
    """One output with several tokens for each request, as speculative decoding would give."""
    rows_by_step = [[output.req_id_to_index[name] for name in names] for output in outputs]
    tokens_by_step = []
    for output, rows in zip(outputs, rows_by_step, strict=True):
        tokens_by_step.append([output.sampled_token_ids[row][0] for row in rows])
    return ModelRunnerOutput(
        req_ids=names,
        req_id_to_index={name: row for row, name in enumerate(names)},
        sampled_token_ids=[list(tokens) for tokens in zip(*tokens_by_step, strict=True)],
        logprobs=None if outputs[0].logprobs is None else _joined_log_probs(outputs, rows_by_step),
    )


def _joined_log_probs(outputs: list[Any], rows_by_step: list[list[int]]) -> LogprobsLists:
    def by_request(name: str) -> np.ndarray:
        """One field's entries for every step of the first request, then for those of the second, and so on."""
        by_step = [getattr(output.logprobs, name)[rows] for output, rows in zip(outputs, rows_by_step, strict=True)]
        return np.concatenate(np.stack(by_step, axis=1))

    token_ids = by_request("logprob_token_ids")
    offsets = list(range(0, len(token_ids) + 1, len(outputs)))
    return LogprobsLists(token_ids, by_request("logprobs"), by_request("sampled_token_ranks"), offsets)
