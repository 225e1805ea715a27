"""The roles that hold an engine: beside the actor, or in a pool of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from verl_like.agents.registry import Agents
from verl_like.agents.runner import EpisodeRunner
from verl_like.config import Config
from verl_like.config.roles import RolloutConfig
from verl_like.data.tokenizer import Tokenizer
from verl_like.dispatch import worker_method
from verl_like.models.source import ModelSource
from verl_like.parallel.rank import Rank
from verl_like.planning.architecture import STOCK_ENGINE
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Engine
from verl_like.rollout.messages import Instruction, Report
from verl_like.rollout.native import NativeEngine
from verl_like.rollout.sglang.engine import SglangEngine, start_sglang
from verl_like.rollout.sharding_manager import ShardingManager
from verl_like.rollout.stock_engine import StockEngine
from verl_like.rollout.transfer import Channel, ChannelSpec, TransferFailed
from verl_like.rollout.vllm.engine import VllmEngine
from verl_like.workers.base import Worker
from verl_like.workers.generators import Episodes, Responses
from verl_like.workers.serving import Inbox, Server


class EngineWorker(Worker):
    def __init__(
        self,
        rank: Rank,
        source: ModelSource,
        plan: EnginePlan,
        config: RolloutConfig,
        vocabulary: int,
        stop_ids: Sequence[int],
    ) -> None:
        super().__init__(rank)
        rank.make_room()
        self.share_size = plan.tensor_parallel
        rank.neighbours(self.share_size)
        source = replace(source, longest=plan.max_length)
        self.engine: Engine
        if plan.name == "vllm":
            self.engine = VllmEngine(rank, source, plan, config, vocabulary, stop_ids)
        elif plan.name == STOCK_ENGINE:
            self.engine = StockEngine(rank.device, source, plan, vocabulary, stop_ids)
        elif plan.name == "sglang":
            self.engine = start_sglang(rank, source, plan, config, vocabulary, stop_ids)
        else:
            self.engine = NativeEngine(rank.device, source, plan, vocabulary, stop_ids, config.cudagraph_capture_sizes)
        self._plan = plan
        self._runner: EpisodeRunner | None = None
        self._server = Server(rank, self.share_size, self.engine, Responses(rank, self.engine), Inbox())

    def close(self) -> None:
        if self._runner:
            self._runner.close()
        if isinstance(self.engine, SglangEngine):
            self.engine.close()

    @worker_method()
    def add_agents(self, config: Config, tokenizer: Tokenizer, store_address: tuple[str, int], name: str) -> None:
        """From now on, requests are tasks, and come back as episodes. The store holds the tools' shared caps."""
        if self.rank.index % self.share_size == 0:
            agents = Agents(config, tokenizer, dist.TCPStore(*store_address), holder=name)
            self._runner = EpisodeRunner(agents, self._plan.max_length)
        self._server.generator = Episodes(self.rank, self.engine, self._plan, self._runner)

    @worker_method()
    def serve(self, version: int) -> Iterator[Report]:
        """Generate until told to pause. The engine must hold the weights of `version`."""
        yield from self._server.serve(version)

    @worker_method(aside=True)
    def instruct(self, number: int, instruction: Instruction) -> None:
        self._server.inbox.put(number, instruction)


class RolloutWorker(EngineWorker):
    """An engine that shares its rank with the actor, and takes turns with it."""

    def __init__(
        self, rank: Rank, plan: EnginePlan, config: RolloutConfig, vocabulary: int, stop_ids: Sequence[int]
    ) -> None:
        policy: Any = rank.roles["actor"].model
        super().__init__(rank, policy.source, plan, config, vocabulary, stop_ids)
        self._manager = ShardingManager(rank, policy, self.engine, plan)

    def offload(self) -> None:
        self._manager.leave()

    @worker_method()
    def sync(self) -> None:
        """Take the device, and the actor's weights if they have changed."""
        self.rank.make_room(self)
        self._manager.enter()


class SeparateRolloutWorker(EngineWorker):
    """An engine that has its pool to itself."""

    _channel: Channel | None = None

    @worker_method()
    def receive_weights(self, spec: ChannelSpec, first_member: int) -> str | None:
        """Returns what went wrong, if another member of the channel is gone. The weights are then unusable."""
        try:
            if self._channel is None or self._channel.spec != spec:
                self._channel = Channel(spec, first_member + self.rank.index, self.rank.device)
            self.engine.load_weights(self._ticking(self._channel.receive()))
        except TransferFailed as error:
            self._channel = None
            return str(error)
        self.engine.wake()
        return None

    def _ticking(self, weights: Iterator[Any]) -> Iterator[Any]:
        for named_tensor in weights:
            self.rank.tick()
            yield named_tensor
