"""What every engine offers: token ids in; token ids, log-probs and a finish reason out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from verl_like.images import EncodedImage, PromptImages
from verl_like.models.weights import Weights
from verl_like.rollout.sampling import Sampling

FinishReason = Literal["stop", "length", "abort"]
NO_TOKENS = np.empty(0, np.int32)


def seeds_of(key: tuple[int, ...], count: int) -> list[int]:
    """Independent seeds for requests."""
    return (np.random.SeedSequence(key).generate_state(count, np.uint64) >> np.uint64(1)).tolist()


@dataclass(frozen=True, eq=False)
class Request:
    id: int
    prompt_ids: np.ndarray
    max_tokens: int  # the engine's length limit may leave fewer
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0  # below 2**63
    log_probs: bool = False
    images: PromptImages | None = None  # of the prompt, or of its start
    # The start of the response, drawn before a pause by any engine. It counts towards `max_tokens`, stop strings and
    # the penalty. The completion holds only the tokens that follow.
    drawn_ids: np.ndarray = field(default_factory=lambda: NO_TOKENS, kw_only=True)

    @property
    def encoded_images(self) -> tuple[EncodedImage, ...]:
        return self.images.pictures if self.images else ()

    @property
    def first_new_route(self) -> int:
        """The first position whose route no earlier part of the response has. Its last token was not yet an input."""
        return len(self.prompt_ids) + len(self.drawn_ids) - 1 if len(self.drawn_ids) else 0

    def new_routes(self, tokens: int) -> int:
        """The positions that a completion of so many tokens has routes for."""
        return len(self.prompt_ids) + len(self.drawn_ids) + tokens - 1 - self.first_new_route

    def tokens_left(self, max_length: int) -> int:
        """The most that an engine with this length limit may still draw."""
        return min(self.max_tokens, max_length - len(self.prompt_ids)) - len(self.drawn_ids)


def check_lengths(requests: Sequence[Request], max_length: int) -> None:
    for request in requests:
        if not len(request.prompt_ids) or request.tokens_left(max_length) < 1:
            raise ValueError(
                f"A prompt of {len(request.prompt_ids)} tokens, with {len(request.drawn_ids)} drawn already, leaves "
                "no room for a response."
            )


@dataclass(frozen=True, eq=False)
class Completion:
    id: int
    token_ids: np.ndarray  # with the stop token, if one was sampled
    log_probs: np.ndarray | None  # under the distribution that was sampled: after all that `Sampling` does
    finish_reason: FinishReason
    # Where `Sampling` asks for them, and a token was drawn. `verl_like.extras` describes both.
    routes: np.ndarray | None = field(default=None, kw_only=True)  # from the request's `first_new_route` on
    kept_ids: np.ndarray | None = field(default=None, kw_only=True)


class Engine(Protocol):
    """An engine starts without weights. After `sleep` it needs `load_weights` and `wake` again."""

    @property
    def busy(self) -> bool: ...

    def waiting(self) -> list[int]:
        """The ids of the requests that have not started, the next one first. Aborting one loses no work."""

    def add(self, requests: Sequence[Request]) -> None:
        """Also while others run. Adjacent requests with equal prompts share the prompt's cache."""

    def abort(self, ids: Collection[int]) -> None:
        """Forget these requests; they give no completion."""

    def pause(self) -> list[Completion]:
        """End every request, running or waiting, with the tokens that it has drawn here. The engine is then idle.

        The reason is "abort", unless the request has ended since the last `step`.
        """

    def step(self) -> list[Completion]:
        """Work for a moment. Returns the requests that ended."""

    def load_weights(self, weights: Weights) -> None:
        """Every parameter, by its name in the transformers model. Drops all that older weights computed."""

    def sleep(self) -> None:
        """Release weights and cache."""

    def wake(self) -> None:
        """Take the cache's memory again."""
