"""Routes and kept ids on their way from the engine's completions to an episode, and to a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from verl_like.batch import Batch
from verl_like.extras import KEPT_IDS, NO_ROUTES, ROUTES, kept_ids_between, kept_offsets, no_kept_ids
from verl_like.rollout.engine import Completion

Turns = Sequence[tuple[np.ndarray, Completion]]  # each turn's prompt, and what the engine drew after it


def extras_of_sequence(prompt_ids: np.ndarray, token_ids: np.ndarray, turns: Turns) -> dict[str, Any]:
    """`routes` and `kept_ids` of a completion that an agent has put together, as far as the engine reported them.

    A turn counts for the tokens that it has in common with the start of the sequence.
    """
    extras = {}
    if any(completion.routes is not None for _, completion in turns):
        extras[ROUTES] = _routes_of_sequence(np.concatenate([prompt_ids, token_ids]), turns)
    if any(completion.kept_ids is not None for _, completion in turns):
        extras[KEPT_IDS] = _kept_ids_of_sequence(np.concatenate([prompt_ids, token_ids]), len(prompt_ids), turns)
    return extras


def _routes_of_sequence(sequence: np.ndarray, turns: Turns) -> np.ndarray:
    """Each position has the routes of the first turn that passed it."""
    parts = []
    known = 0
    for prompt_ids, completion in turns:
        if completion.routes is None:
            continue
        end = min(_common_length(sequence, prompt_ids, completion), len(completion.routes))
        if end > known:
            parts.append(completion.routes[known:end])
            known = end
    return np.concatenate(parts) if parts else NO_ROUTES


def _kept_ids_of_sequence(sequence: np.ndarray, prompt_length: int, turns: Turns) -> np.ndarray:
    parts = []
    known = prompt_length
    for prompt_ids, completion in sorted(turns, key=lambda turn: len(turn[0])):
        start = max(len(prompt_ids), known)
        end = _common_length(sequence, prompt_ids, completion)
        if completion.kept_ids is not None and end > start:
            parts.append(no_kept_ids(start - known))
            parts.append(kept_ids_between(completion.kept_ids, start - len(prompt_ids), end - len(prompt_ids)))
            known = end
    return np.concatenate([*parts, no_kept_ids(len(sequence) - known)])


def _common_length(sequence: np.ndarray, prompt_ids: np.ndarray, completion: Completion) -> int:
    turn = np.concatenate([prompt_ids, completion.token_ids])[: len(sequence)]
    differences = np.flatnonzero(turn != sequence[: len(turn)])
    return int(differences[0]) if len(differences) else len(turn)


def with_extras(batch: Batch, completions: Sequence[Completion]) -> Batch:
    """There is one completion for each response, which may begin with the end of its episode's prompt."""
    if any(completion.routes is not None for completion in completions):
        batch = with_routes(batch, [completion.routes for completion in completions])
    if any(completion.kept_ids is not None for completion in completions):
        responses = zip(completions, batch.lengths.tolist(), strict=True)
        batch = batch.with_extra(KEPT_IDS, [_padded(completion.kept_ids, length) for completion, length in responses])
    return batch


def _padded(kept_ids: np.ndarray | None, tokens: int) -> np.ndarray:
    if kept_ids is None:
        return no_kept_ids(tokens)
    missing = tokens - (len(kept_offsets(kept_ids)) - 1)
    return np.concatenate([no_kept_ids(missing), kept_ids]) if missing else kept_ids


def with_routes(batch: Batch, of_sequences: Sequence[np.ndarray | None]) -> Batch:
    """Each response comes with the routes of its prompt and itself. A prompt, computed once, takes the first's."""
    prompt_lengths = batch.prompt_lengths.tolist()
    of_prompts = [NO_ROUTES] * batch.num_groups
    of_responses = []
    for group, given in zip(batch.groups.tolist(), of_sequences, strict=True):
        routes = NO_ROUTES if given is None else given
        of_prompt = routes[: prompt_lengths[group]]
        if len(of_prompt) > len(of_prompts[group]):
            of_prompts[group] = of_prompt
        of_responses.append(routes[prompt_lengths[group] :])
    return batch.with_extra(ROUTES, of_responses, of_prompts)
