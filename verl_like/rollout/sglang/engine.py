"""SGLang behind the engine interface."""

import os
from collections import deque
from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist

from verl_like.config.rollout import RolloutConfig
from verl_like.models.source import ModelSource
from verl_like.models.weights import Weights, published_weights
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import EnginePlan
from verl_like.planning.sglang import server_python
from verl_like.rollout.engine import Completion, Request, seeds_of
from verl_like.rollout.sglang.arguments import server_arguments
from verl_like.rollout.sglang.server import SglangServer
from verl_like.rollout.sglang.streams import Streams
from verl_like.rollout.sglang.weights import send_weights
from verl_like.rollout.stop_strings import StopStrings

IDLE_SECONDS = 60  # for the server to end what was aborted


def start_sglang(
    rank: Rank, source: ModelSource, plan: EnginePlan, config: RolloutConfig, vocabulary: int, stop_ids: Sequence[int]
) -> "SglangEngine":
    """The first rank of an engine starts one server for the devices of all its ranks."""
    gpus = [_gpu_of(rank)] * plan.tensor_parallel
    if plan.tensor_parallel > 1:
        dist.all_gather_object(gpus, _gpu_of(rank), rank.neighbours(plan.tensor_parallel))
    torch.cuda.empty_cache()
    if rank.index % plan.tensor_parallel:
        return SglangEngine(rank, plan, None, source, stop_ids)
    python = server_python(config)
    assert python is not None
    # SGLang has one generator for all requests. Engines in separate pools all have rank 0, and differ by process.
    (seed,) = seeds_of((config.seed, rank.index, os.getpid()), 1)
    arguments = server_arguments(source, plan, config, rank.device.type, seed % 2**31)
    server = SglangServer(python, arguments, vocabulary, gpus)
    try:
        server.wait_until_ready(rank.tick)
        return SglangEngine(rank, plan, server, source, stop_ids)
    except BaseException:
        server.close()
        raise


def _gpu_of(rank: Rank) -> str | None:
    """As CUDA_VISIBLE_DEVICES names it."""
    if rank.device.type != "cuda":
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[rank.device.index] if visible else str(rank.device.index)


class SglangEngine:
    """All ranks of an engine make the same calls. Those without the `server` only keep step with the first."""

    def __init__(
        self, rank: Rank, plan: EnginePlan, server: SglangServer | None, source: ModelSource, stop_ids: Sequence[int]
    ) -> None:
        self._rank = rank
        self._plan = plan
        self.server = server
        self._streams = Streams(server, plan.max_length, stop_ids, StopStrings(source)) if server else None
        self._skeleton = source.stock_skeleton(source.config())
        self._asleep: set[str] = set()
        self._loaded = False
        self.busy = False
        if plan.sleep:
            self.sleep()

    def waiting(self) -> list[int]:
        return self._streams.waiting() if self._streams else []

    def add(self, requests: Sequence[Request]) -> None:
        if self._asleep or not self._loaded:
            raise RuntimeError("The engine has no weights or is asleep.")
        if self._streams:
            self._streams.add(requests)
        self._agree_on_busy()

    def abort(self, ids: Collection[int]) -> None:
        if self._streams:
            self._streams.abort(ids)
        self._agree_on_busy()

    def pause(self) -> list[Completion]:
        paused = self._streams.pause() if self._streams else []
        self._agree_on_busy()
        return paused

    def step(self) -> list[Completion]:
        ended = self._streams.step() if self._streams else []
        self._agree_on_busy()
        return ended

    def load_weights(self, weights: Weights) -> None:
        if self.busy:
            raise RuntimeError("Weights cannot change while requests run.")
        self._empty_cache()
        self._wake("weights")
        if self.server:
            send_weights(self.server, published_weights(self._skeleton, weights), self._plan.tensor_parallel)
        else:
            deque(weights, maxlen=0)  # all ranks gather each weight together
        self._loaded = True

    def sleep(self) -> None:
        awake = sorted({"weights", "kv_cache"} - self._asleep)
        self._empty_cache()
        if self.server and awake:
            self.server.post("/release_memory_occupation", {"tags": awake})
        self._wait_for_all_ranks()  # before any of them uses that memory
        self._asleep.update(awake)
        self._loaded = False

    def wake(self) -> None:
        self._wake("kv_cache")

    def close(self) -> None:
        if self.server:
            self.server.close()

    def _wake(self, part: str) -> None:
        if part not in self._asleep:
            return
        self._wait_for_all_ranks()  # until each has freed its memory
        if self.server:
            self.server.post("/resume_memory_occupation", {"tags": [part]})
        self._asleep.remove(part)

    def _empty_cache(self) -> None:
        """This also leaves the server idle. It would crash if it were asked for its memory any sooner."""
        if self.server and self._streams and "kv_cache" not in self._asleep:
            self._streams.pause()
            self.server.post(f"/flush_cache?timeout={IDLE_SECONDS}")

    def _agree_on_busy(self) -> None:
        self.busy = self._rank.from_first(bool(self._streams and self._streams.busy), self._plan.tensor_parallel)

    def _wait_for_all_ranks(self) -> None:
        if self._plan.tensor_parallel > 1:
            dist.all_reduce(torch.zeros(1), group=self._rank.neighbours(self._plan.tensor_parallel))
