"""The bridge between the actor's shards and an engine on the same rank."""

from typing import Any, Protocol

import torch

from verl_like.models.weights import whole_weights
from verl_like.parallel.rank import Rank
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Engine


class Policy(Protocol):
    model: Any
    version: int

    def restore(self) -> None: ...

    def offload(self) -> None: ...


class ShardingManager:
    def __init__(self, rank: Rank, policy: Policy, engine: Engine, plan: EnginePlan) -> None:
        self._rank = rank
        self._policy = policy
        self._engine = engine
        self._plan = plan
        self._version: int | None = None  # of the weights that the engine holds

    def enter(self) -> None:
        """Make the engine ready, with the policy's present weights. All ranks together."""
        if self._version != self._policy.version:
            self._policy.restore()
            self._hand_over_memory()
            self._engine.load_weights(whole_weights(self._policy.model, getattr(torch, self._plan.dtype), self._rank))
            self._version = self._policy.version
        self._policy.offload()
        self._hand_over_memory()
        self._engine.wake()

    def leave(self) -> None:
        """Hand the engine's memory back, if the plan needs it."""
        if self._plan.sleep and self._version is not None:
            self._engine.sleep()
            self._version = None

    def _hand_over_memory(self) -> None:
        """vLLM and SGLang have allocators of their own, which cannot use what torch keeps in reserve."""
        if self._plan.sleep and self._plan.name in ("vllm", "sglang"):
            torch.cuda.empty_cache()
