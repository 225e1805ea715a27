"""What every engine offers: token ids in; token ids, log-probs and a finish reason out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from verl_like.config.roles import SamplingConfig
from verl_like.images import PromptImages
from verl_like.models.weights import Weights

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    ignore_eos: bool = False

    @classmethod
    def of(cls, config: SamplingConfig, ignore_eos: bool = False) -> "Sampling":
        if not (config.do_sample and config.temperature):
            return cls(0.0, ignore_eos=ignore_eos)
        return cls(config.temperature, max(config.top_k, 0), config.top_p, ignore_eos)

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


def seeds_of(key: tuple[int, ...], count: int) -> list[int]:
    """Independent seeds for requests."""
    return (np.random.SeedSequence(key).generate_state(count, np.uint64) >> np.uint64(1)).tolist()


@dataclass(frozen=True, eq=False)
class Request:
    id: int
    prompt_ids: np.ndarray
    max_tokens: int  # the engine's length limit may leave fewer
    sampling: Sampling = Sampling()
    seed: int = 0  # below 2**63
    log_probs: bool = False
    images: PromptImages | None = None  # of the prompt, or of its start


@dataclass(frozen=True, eq=False)
class Completion:
    id: int
    token_ids: np.ndarray  # with the stop token, if one was sampled
    log_probs: np.ndarray | None  # under the distribution that was sampled: after temperature, top-k and top-p
    finish_reason: FinishReason


class Engine(Protocol):
    """An engine starts without weights. After `sleep` it needs `load_weights` and `wake` again."""

    @property
    def busy(self) -> bool: ...

    def add(self, requests: Sequence[Request]) -> None:
        """Also while others run. Adjacent requests with equal prompts share the prompt's cache."""

    def abort(self, ids: Collection[int]) -> None:
        """Forget these requests; they give no completion."""

    def step(self) -> list[Completion]:
        """Work for a moment. Returns the requests that ended."""

    def load_weights(self, weights: Weights) -> None:
        """Every parameter, by its name in the transformers model. Drops all that older weights computed."""

    def sleep(self) -> None:
        """Release weights and cache."""

    def wake(self) -> None:
        """Take the cache's memory again."""
