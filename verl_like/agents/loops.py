"""The interface of agent loops, under verl's names. A loop object serves one episode."""

import asyncio
import time
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict

REGISTERED: dict[str, type["AgentLoopBase"]] = {}


class AgentLoopOutput(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    """1 on the tokens that the model sampled."""
    response_logprobs: list[float] | None = None
    multi_modal_data: dict[str, Any] | None = None
    """Under `image`: the row's images, and then those that the loop has added."""
    reward_score: float | None = None
    """If set, the reward function is not called."""
    turn_rewards: list[float] | None = None
    """For each token, the part of the score that was earned there. The rest lies on the episode's last token."""
    num_turns: int = 0
    metrics: Any = None
    extra_fields: dict[str, Any] = {}
    """They join `extra_info` for the reward function."""


class TokenOutput(list[int]):
    """One generation. It is also the list of its ids, as in verl 0.5."""

    def __init__(self, token_ids: list[int], log_probs: list[float] | None, stop_reason: str) -> None:
        super().__init__(token_ids)
        self.token_ids = token_ids
        self.log_probs = log_probs
        self.stop_reason = stop_reason
        # verl's loops read these three.
        self.routed_experts = None
        self.num_preempted = None
        self.extra_fields: dict[str, Any] = {}


class AgentLoopBase:
    """`server_manager.generate(request_id, prompt_ids=, sampling_params=)` gives a `TokenOutput`."""

    def __init__(
        self, trainer_config: Any, server_manager: Any, tokenizer: Any, processor: Any = None, **keywords: Any
    ) -> None:
        self.config = trainer_config.config
        self.rollout_config = self.config.actor_rollout_ref.rollout
        self.data_config = self.config.data
        self.apply_chat_template_kwargs = self.data_config.apply_chat_template_kwargs
        self.server_manager = server_manager
        self.tokenizer = tokenizer
        self.processor = processor
        self.loop = asyncio.get_running_loop()

    @classmethod
    def init_class(cls, config: Any, tokenizer: Any, processor: Any = None, **keywords: Any) -> None:
        """Once in each process, before the first episode."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput | list[AgentLoopOutput]:
        """`row` has the row's columns, with the messages in `raw_prompt`.

        A list holds the sequences of one episode. The last one has its score, `num_turns` and `extra_fields`.
        """
        raise NotImplementedError

    async def apply_chat_template(
        self, messages: list[dict[str, Any]], tools: Any = None, remove_system_prompt: bool = False, **unused: Any
    ) -> list[int]:
        """The ids of a whole prompt. With `remove_system_prompt`, those of replies that follow a turn of the model."""
        if remove_system_prompt:
            return self.server_manager.toolbox.tokenizer.after_turn(messages)
        return self.server_manager.prompt_ids(messages, tools)


def register(name: str) -> Callable[[type[AgentLoopBase]], type[AgentLoopBase]]:
    def add(loop_class: type[AgentLoopBase]) -> type[AgentLoopBase]:
        REGISTERED[name] = loop_class
        return loop_class

    return add


def rollout_trace_op(function: Any) -> Any:
    """verl's tracing mark, which has no effect here."""
    return function


@contextmanager
def simple_timer(name: str, totals: MutableMapping[str, float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    totals[name] = totals.get(name, 0.0) + time.perf_counter() - start
