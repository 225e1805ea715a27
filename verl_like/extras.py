"""The two things that an engine can report of its tokens besides their log-probs, and how each is laid out.

Routes are [positions, layers, k]: the experts that each layer chose at each position of a sequence, from the first one
on. The array may end early, and a dense layer's entries mean nothing.

Kept ids are one vector: for each token, the ids among which it was drawn, and then `END`. A token without any ids was
drawn from the whole vocabulary, or not at all.
"""

import numpy as np

ROUTES = "routes"
KEPT_IDS = "kept_ids"
NO_ROUTES = np.empty((0, 0, 0), np.uint8)
END = -1
TIED_IDS = 32  # Top-k also keeps the ids that tie with the k-th. So many of them are reported.


def compact_routes(routes: np.ndarray) -> np.ndarray:
    """A copy with one byte for each expert, where that is enough."""
    return routes.astype(np.uint8 if routes.max(initial=0) < 256 else np.int16)


def kept_ids_of(tokens: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """`candidates` is [tokens, width], and negative where unused. Each token comes first among its own ids."""
    table = np.column_stack([tokens, candidates, np.full(len(tokens), END)]).astype(np.int32)
    wanted = np.ones(table.shape, bool)
    wanted[:, 1:-1] = (candidates >= 0) & (candidates != tokens[:, None])
    return table[wanted]


def no_kept_ids(tokens: int) -> np.ndarray:
    return np.full(tokens, END, np.int32)


def kept_offsets(kept_ids: np.ndarray) -> np.ndarray:
    """[tokens + 1]: where each token's entries start."""
    return np.concatenate([[0], np.flatnonzero(kept_ids == END) + 1])


def kept_ids_between(kept_ids: np.ndarray, start: int, end: int) -> np.ndarray:
    """Those of the tokens from `start` up to `end`."""
    offsets = kept_offsets(kept_ids)
    return kept_ids[offsets[start] : offsets[end]]
