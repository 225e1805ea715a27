"""The native engine serves a model only if it decodes a shrunken, random copy as stock transformers does."""

from dataclasses import replace

import numpy as np
import torch

from verl_like.batch import Batch
from verl_like.errors import summary
from verl_like.models.admission import TOLERANCE, random_copy
from verl_like.models.families import family_of, latent_width
from verl_like.models.plain import plain_outputs
from verl_like.models.shrinking import POSITIONS, VOCABULARY, WINDOW
from verl_like.models.source import ModelSource
from verl_like.models.vision import has_vision
from verl_like.models.weights import stored_tensors
from verl_like.planning.plan import EnginePlan
from verl_like.rollout.engine import Completion, Request
from verl_like.rollout.native.engine import NativeEngine

NEW_TOKENS = 3


def why_not_native(source: ModelSource, check: bool = True) -> str | None:
    """For a model that can be packed. The few vision families have tests of their own."""
    config = source.config()
    lacking = "latent attention" if latent_width(config.get_text_config()) else family_of(config).native_lacks
    if lacking:
        return f"it has no support for {lacking}"
    if has_vision(config) or not check:
        return None
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            error = _largest_error(replace(source, shrunken=True))
    except Exception as failure:  # model code may raise anything
        return f"it fails on a shrunken copy ({summary(failure)})"
    if error <= TOLERANCE:
        return None
    return f"on a shrunken copy, its log-probs differ from transformers' by up to {error:.3g}"


def _largest_error(source: ModelSource) -> float:
    plain = random_copy(source)
    plan = EnginePlan(max_length=POSITIONS, max_requests=2, cache_tokens=4 * POSITIONS)
    engine = NativeEngine(torch.device("cpu"), source, plan, VOCABULARY, stop_ids=())
    engine.load_weights(stored_tensors(plain).items())
    prompts = [torch.randint(VOCABULARY - 1, (length,)).numpy() for length in (2, 3 * WINDOW)]
    engine.add([Request(index, prompt, NEW_TOKENS, log_probs=True) for index, prompt in enumerate(prompts)])
    ended: list[Completion] = []
    while engine.busy:
        ended += engine.step()
    ended.sort(key=lambda completion: completion.id)
    batch = Batch.from_lists(prompts, [0, 1], [completion.token_ids for completion in ended])
    expected = plain_outputs(plain, batch, VOCABULARY)["log_probs"].numpy()
    log_probs = np.concatenate([completion.log_probs for completion in ended if completion.log_probs is not None])
    return float(np.abs(log_probs - expected).max())
