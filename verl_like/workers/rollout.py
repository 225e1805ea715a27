"""Generation with the actor's present weights."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from verl_like.agents.episode import Episode, Task
from verl_like.agents.registry import Agents
from verl_like.agents.runner import EpisodeRunner
from verl_like.config import Config
from verl_like.config.roles import RolloutConfig
from verl_like.data.tokenizer import Tokenizer
from verl_like.dispatch import Gather, balance, worker_method
from verl_like.errors import Abandoned
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Completion, Engine, Request
from verl_like.rollout.native import NativeEngine
from verl_like.rollout.sharding_manager import ShardingManager
from verl_like.rollout.vllm.engine import VllmEngine
from verl_like.workers.base import Worker

REPORT_SECONDS = 0.1
HEARTBEAT_SECONDS = 0.5  # an empty report lets the driver look at the rewards, and cancel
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
        self._max_length, self._cancelled = plan.max_length, False
        self._runner: EpisodeRunner | None = None

    def offload(self) -> None:
        self._manager.leave()

    @worker_method()
    def sync(self) -> None:
        """Give the engine the actor's weights, if it lacks them, and forget an earlier `cancel`."""
        self._cancelled = False
        self._enter()

    @worker_method(aside=True)
    def cancel(self) -> None:
        """End the generation that is under way. What has not ended gives no result."""
        self._cancelled = True

    @worker_method()
    def add_agents(self, config: Config, tokenizer: Tokenizer) -> None:
        """Only the first rank of each engine runs them, so that each tool is called once."""
        if self.rank.index % self.share_size == 0:
            # A connection of its own, which no rendezvous can hold up.
            store = dist.group.WORLD.get_group_store().clone()  # type: ignore[union-attr]
            agents = Agents(config, tokenizer, store)
            self._runner = EpisodeRunner(agents, self._max_length)

    @worker_method(by_groups)
    def generate(self, requests: Sequence[Request]) -> Iterator[list[Completion]]:
        """Completions in the order in which they end."""
        self._enter()
        yield from _in_reports(self._completions(requests))

    @worker_method(by_groups)
    def run_episodes(self, tasks: Sequence[Task]) -> Iterator[list[Episode]]:
        """Episodes in the order in which they end. Needs `add_agents`."""
        self._enter()
        yield from _in_reports(self._episodes(tasks))

    def _enter(self) -> None:
        self.rank.make_room(self)
        self._manager.enter()

    def _agreed(self, goes_on: bool, news: Any = None) -> tuple[bool, Any]:
        """The ranks of an engine must schedule alike, so they follow the first."""
        own = self.rank.asked_to_stop, goes_on and not self._cancelled, news
        stop, goes_on, news = self.rank.from_first(own, self.share_size)
        if stop:
            raise Abandoned
        return goes_on, news

    def _completions(self, requests: Sequence[Request]) -> Iterator[list[Completion]]:
        try:
            self.engine.add(requests)
            for step in itertools.takewhile(lambda _: self.engine.busy, itertools.count()):
                if step % STEPS_BETWEEN_STOPS == 0 and not self._agreed(True)[0]:
                    return
                yield self.engine.step()
                self.rank.tick()
        finally:
            if self.engine.busy:
                self.engine.abort({request.id for request in requests})

    def _episodes(self, tasks: Sequence[Task]) -> Iterator[list[Episode]]:
        runner, engine = self._runner, self.engine
        completions: list[Completion] = []
        added: set[int] = set()
        try:
            if runner:
                runner.start(tasks)
            while True:
                requests, ended = runner.exchange(completions, idle=not engine.busy) if runner else ([], [])
                yield ended
                goes_on, requests = self._agreed(bool(runner and runner.busy), requests)
                if not goes_on:
                    return
                if requests:
                    engine.add(requests)
                    added.update(request.id for request in requests)
                if engine.busy or (runner and runner.in_a_call):
                    self.rank.tick()
                completions = engine.step() if engine.busy else []
        finally:
            if runner:
                runner.cancel()
            if engine.busy:
                engine.abort(added)


def _in_reports(rounds: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """Fewer and longer lists, for the way to the driver."""
    held, reported = [], time.monotonic()
    for ended in rounds:
        held += ended
        if time.monotonic() > reported + (REPORT_SECONDS if held else HEARTBEAT_SECONDS):
            yield held
            held, reported = [], time.monotonic()
    if held:
        yield held
