"""One line for each setting that makes the run much slower than it need be."""

from collections.abc import Iterator
from dataclasses import replace

from verl_like.config import Config
from verl_like.errors import InputError
from verl_like.planning.memory import ModelMemory
from verl_like.planning.model_requests import ModelRequest
from verl_like.planning.search import EFFICIENT_TOKENS, Candidate, Search
from verl_like.planning.settings import ROLES


def costly_settings(config: Config, search: Search, chosen: Candidate, generates: bool) -> Iterator[str]:
    """Compares the chosen plan with the one that the planner would make without the user's memory settings."""
    if search.hardware.device == "cpu":
        return
    open_requests = {role: _without_memory_settings(request) for role, request in search.models.items()}
    try:
        unconstrained = replace(search, models=open_requests).best()
    except InputError:
        return
    for role, memory in chosen.models.items():
        yield from _needless_savings(role, memory, unconstrained.models[role])
        yield from _small_micro_batches(role, search.models[role], search.longest)
    if generates and config.rollout.enforce_eager:
        yield f"Slow: {ROLES}.rollout.enforce_eager=true decodes without CUDA graphs."
    if config.actor.use_torch_compile is False:
        yield f"Slow: {ROLES}.actor.use_torch_compile=false leaves the blocks and heads uncompiled."


def _without_memory_settings(request: ModelRequest) -> ModelRequest:
    ceiling = replace(request.ceiling, offload_activations=False, compute_from_host=False)
    return replace(request, ceiling=ceiling, recompute=None, offload_weights=None, offload_optimizer=None)


def _needless_savings(role: str, chosen: ModelMemory, unconstrained: ModelMemory) -> Iterator[str]:
    needed = unconstrained.plan.recomputed_layers
    if chosen.plan.recomputed_layers > needed + chosen.shape.layers // 3:
        yield (
            f"Slow: the {role} recomputes every layer as set (enable_gradient_checkpointing), which adds up to "
            f"a third to its update; {needed} would fit."
        )
    offloads_more = chosen.trained and chosen.idle < unconstrained.idle
    if chosen.plan.compute_from_host or offloads_more:
        yield f"Slow: the {role} is copied to and from the host as set (*_offload), though it fits the device."


def _small_micro_batches(role: str, request: ModelRequest, longest: int) -> Iterator[str]:
    if request.ceiling.stock_attention:  # no setting has made them small
        return
    limits = request.ceiling.training
    efficient = EFFICIENT_TOKENS["cuda"]
    if limits.samples and limits.samples * longest < efficient * 2:
        yield f"Slow: the {role}'s micro-batches are small as set (ppo_micro_batch_size*); unset it."
    if request.ceiling.trained and limits.tokens < efficient / 2:
        yield f"Slow: the {role}'s micro-batches are small as set (ppo_max_token_len_per_gpu); unset it."
