"""vLLM in this process."""

import gc
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from verl_like.config.rollout import RolloutConfig
from verl_like.extras import compact_routes
from verl_like.models.source import ModelSource
from verl_like.models.weights import Weights
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Completion, FinishReason, Request, check_lengths
from verl_like.rollout.stop_strings import StopStrings
from verl_like.rollout.vllm.arguments import llm_arguments
from verl_like.rollout.vllm.model import VllmModel
from verl_like.rollout.vllm.process import prepare_process
from verl_like.rollout.vllm.requests import prompts, sampling_parameters


@dataclass(eq=False)
class Unfinished:
    request: Request
    vllm_id: str  # the name that we gave it, with a random suffix
    checked: int = 0  # tokens that are known to complete no stop string
    routes: Sequence[np.ndarray] = ()  # vLLM's own list, to which each step adds a part

    def completion(self, token_ids: Sequence[int], log_probs: Any, reason: FinishReason) -> Completion:
        """`log_probs` are vLLM's flat ones, and may go on beyond `token_ids`."""
        sampled = None
        if self.request.log_probs:  # the sampled token comes first at each position
            sampled = np.array(log_probs.logprobs, np.float32)[log_probs.start_indices[: len(token_ids)]]
        routes = None
        kept_ids = None
        if len(token_ids) and self.request.sampling.reports_routes:
            routes = compact_routes(np.concatenate(self.routes)[: self.request.new_routes(len(token_ids))])
        if len(token_ids) and self.request.sampling.kept_width:
            kept_ids = log_probs.of_first(len(token_ids))
        ids = np.array(token_ids, np.int32)
        return Completion(self.request.id, ids, sampled, reason, routes=routes, kept_ids=kept_ids)


class VllmEngine:
    def __init__(
        self,
        rank: Rank,
        source: ModelSource,
        plan: EnginePlan,
        config: RolloutConfig,
        vocabulary: int,
        stop_ids: Sequence[int],
    ) -> None:
        self._on_gpu = rank.device.type == "cuda"
        self._memory_peaks = rank.memory_peaks
        self._max_length = plan.max_length
        self._vocabulary = vocabulary
        self._stop_ids = stop_ids
        self._stop_strings = StopStrings(source)
        prepare_process(self._on_gpu, bool(config.enable_rollout_routing_replay))
        from vllm import LLM
        from vllm.config import VllmConfig

        from verl_like.rollout.vllm.bursts import decode_in_bursts

        self._cpu_config = None if self._on_gpu else VllmConfig()
        with self._configured():
            self._llm = LLM(**llm_arguments(rank, source, plan, config))
        self._engine = self._llm.llm_engine
        core = self._engine.engine_core.engine_core
        decode_in_bursts(core)
        self._scheduler = core.scheduler
        self._model = VllmModel(self._llm, source, plan, vocabulary)
        if config.enable_rollout_routing_replay:
            from verl_like.rollout.vllm.reports import capture_all_routes

            capture_all_routes(self._model.module, self._on_gpu)
        self._unfinished: dict[int, Unfinished] = {}
        self._with_stop_strings: dict[int, Unfinished] = {}  # a part of them
        self._asleep: set[str] = set()
        self._loaded = False
        if plan.sleep:
            self.sleep()
        gc.freeze()

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def waiting(self) -> list[int]:
        waiting = []
        for id, entry in self._unfinished.items():
            progress = self._scheduler.requests[entry.vllm_id]
            if not progress.num_computed_tokens and not progress.num_output_tokens:
                waiting.append(id)
        return waiting

    def add(self, requests: Sequence[Request]) -> None:
        if self._asleep or not self._loaded:
            raise RuntimeError("The engine has no weights or is asleep.")
        check_lengths(requests, self._max_length)
        for request, prompt in zip(requests, prompts(requests, self._llm.renderer), strict=True):
            parameters = sampling_parameters(request, self._stop_ids, self._max_length, self._vocabulary)
            entry = Unfinished(request, self._engine.add_request(str(request.id), prompt, parameters))
            self._unfinished[request.id] = entry
            if request.sampling.reports_routes or request.sampling.kept_width:
                self._collect_reports(entry)
            if request.sampling.stop:
                self._with_stop_strings[request.id] = entry

    def abort(self, ids: Collection[int]) -> None:
        aborted = [id for id in set(ids) if id in self._unfinished]
        for id in aborted:
            self._forget(id)
        self._engine.abort_request([str(id) for id in aborted])
        gc.enable()

    def pause(self) -> list[Completion]:
        paused = []
        for entry in self._unfinished.values():
            token_ids, log_probs = self._drawn_so_far(entry)
            paused.append(entry.completion(token_ids, log_probs, "abort"))
        self.abort(list(self._unfinished))
        return paused

    def step(self) -> list[Completion]:
        gc.disable()  # each step makes objects per request, and collections would take a large part of the time
        try:
            with self._configured():
                outputs = self._engine.step()
            ended = [self._completion(output) for output in outputs if output.finished]
            return ended + self._end_at_stop_strings()
        finally:
            if not self.busy:
                gc.enable()

    def load_weights(self, weights: Weights) -> None:
        if self.busy:
            raise RuntimeError("Weights cannot change while requests run.")
        self._wake("weights")
        self._model.load(weights)
        self._loaded = True

    def sleep(self) -> None:
        if self._on_gpu and not self._asleep:
            self._llm.sleep(level=2)
        self._asleep = {"weights", "kv_cache"}
        self._loaded = False
        self._note_memory()

    def wake(self) -> None:
        self._wake("kv_cache")

    def _wake(self, part: str) -> None:
        if part not in self._asleep:
            return
        if self._on_gpu:
            self._llm.wake_up([part])
        self._asleep.remove(part)
        self._note_memory()

    def _note_memory(self) -> None:
        from verl_like.rollout.vllm.private import pooled_bytes

        if self._on_gpu:
            self._memory_peaks.note_handed_back(pooled_bytes(self._asleep))

    def _configured(self) -> AbstractContextManager[Any]:
        """On a CPU without AVX-512, vLLM's experts look for a current configuration in every forward pass."""
        from vllm.config import set_current_vllm_config

        return nullcontext() if self._on_gpu else set_current_vllm_config(self._cpu_config)

    def _collect_reports(self, entry: Unfinished) -> None:
        from verl_like.rollout.vllm.reports import KeptIds

        state = self._engine.output_processor.request_states[entry.vllm_id]
        entry.routes = state.routed_experts_chunks
        if entry.request.sampling.kept_width:
            state.logprobs_processor.logprobs = KeptIds(entry.request.sampling.kept_width)

    def _forget(self, id: int) -> Unfinished:
        self._with_stop_strings.pop(id, None)
        return self._unfinished.pop(id)

    def _drawn_so_far(self, entry: Unfinished) -> tuple[list[int], Any]:
        """The tokens and their log-probs. vLLM itself reports a request only when it ends."""
        state = self._engine.output_processor.request_states[entry.vllm_id]
        return state.detokenizer.output_token_ids, state.logprobs_processor.logprobs

    def _completion(self, output: Any) -> Completion:
        entry = self._forget(int(output.request_id))
        response = output.outputs[0]
        if response.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a request with {response.finish_reason!r}.")
        end = self._stop_strings.end(entry.request, response.token_ids, entry.checked)
        if end is not None:
            return entry.completion(response.token_ids[:end], response.logprobs, "stop")
        return entry.completion(response.token_ids, response.logprobs, response.finish_reason)

    def _end_at_stop_strings(self) -> list[Completion]:
        ended = []
        for entry in self._with_stop_strings.values():
            token_ids, log_probs = self._drawn_so_far(entry)
            end = self._stop_strings.end(entry.request, token_ids, entry.checked)
            entry.checked = len(token_ids)
            if end is not None:
                ended.append(entry.completion(token_ids[:end], log_probs, "stop"))
        if ended:
            self.abort([completion.id for completion in ended])
        return ended
