"""Generation with the actor's present weights."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from verl_like.config.roles import RolloutConfig
from verl_like.dispatch import Gather, balance, worker_method
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Completion, Engine, Request
from verl_like.rollout.native import NativeEngine
from verl_like.rollout.sharding_manager import ShardingManager
from verl_like.rollout.vllm_engine import VllmEngine
from verl_like.workers.base import Worker

REPORT_SECONDS = 0.1
STEPS_BETWEEN_STOPS = 8


def by_groups(requests: Sequence[Request], shares: int) -> tuple[list[list[Request]], Gather]:
    """Adjacent requests for one prompt stay together, unless an engine would go without work."""
    groups = [list(group) for _, group in itertools.groupby(requests, lambda request: request.prompt_ids.tobytes())]
    most = max(1, -(-len(requests) // shares))
    groups = [group[start : start + most] for group in groups for start in range(0, len(group), most)]
    costs = [len(group[0].prompt_ids) + sum(request.max_tokens for request in group) for group in groups]
    return [[request for index in mine for request in groups[index]] for mine in balance(costs, shares)], list


class RolloutWorker(Worker):
    def __init__(
        self,
        rank: Rank,
        plan: EnginePlan,
        config: RolloutConfig,
        vocabulary: int,
        stop_ids: Sequence[int],
        policy_role: str = "actor",
    ) -> None:
        super().__init__(rank)
        rank.make_room()
        self.share_size = plan.tensor_parallel
        rank.neighbours(self.share_size)
        policy: Any = rank.roles[policy_role].model
        self.engine: Engine
        if plan.name == "vllm":
            self.engine = VllmEngine(rank, policy.source, plan, config, vocabulary, stop_ids)
        else:
            sizes = config.cudagraph_capture_sizes
            self.engine = NativeEngine(rank.device, policy.source, plan, vocabulary, stop_ids, sizes)
        self._manager = ShardingManager(rank, policy, self.engine, plan)

    def park(self) -> None:
        self._manager.leave()

    @worker_method()
    def sync(self) -> None:
        """Give the engine the actor's weights, if it lacks them. `generate` does so by itself."""
        self.rank.make_room(self)
        self._manager.enter()

    @worker_method(by_groups)
    def generate(self, requests: Sequence[Request]) -> Iterator[list[Completion]]:
        """Completions in the order in which they end."""
        self.sync()
        ended: list[Completion] = []
        reported = time.monotonic()
        try:
            self.engine.add(requests)
            for step in itertools.takewhile(lambda _: self.engine.busy, itertools.count()):
                if step % STEPS_BETWEEN_STOPS == 0:
                    self.rank.tick_or_stop(among=self.share_size)
                ended += self.engine.step()
                self.rank.tick()
                if ended and (time.monotonic() > reported + REPORT_SECONDS or not self.engine.busy):
                    yield ended
                    ended, reported = [], time.monotonic()
        finally:
            if self.engine.busy:
                self.engine.abort({request.id for request in requests})
