"""The routers of a mixture of experts: finding them, noting their choices, and choosing in their place."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from verl_like.models.blocks import blocks_of

ROUTER_NAMES = ("gate", "router")  # of the module beside `experts`
PROBE_TOKENS = 16


def routers_of(model: Any) -> dict[int, Any]:
    """By the index of their block. A dense block has none."""
    routers = {}
    for index, block in enumerate(blocks_of(model)):
        for module in block.modules():
            children = dict(module.named_children())
            names = [name for name in ROUTER_NAMES if name in children]
            if names and "experts" in children:
                routers[index] = children[names[0]]
    return routers


@dataclass(frozen=True)
class GateRule:
    """How a router weighs the experts that are chosen, given its first output."""

    scoring: Literal["softmax", "sigmoid", "as given"]
    normalised: bool

    def weights(self, router: Any, logits: Tensor, experts: Tensor) -> Tensor:
        """[tokens, k] for the `experts`, [tokens, k]."""
        scores = logits.float()
        if self.scoring == "softmax":
            scores = scores.softmax(-1)
        elif self.scoring == "sigmoid":
            scores = scores.sigmoid()
        weights = scores.gather(1, experts)
        if self.normalised:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if hasattr(router, "per_expert_scale"):
            weights = weights * router.per_expert_scale[experts]
        return weights * getattr(router, "routed_scaling_factor", 1.0)


@torch.no_grad()
def gate_rule(skeleton: Any) -> GateRule | None:
    """The rule that gives the model's own gate weights, on a copy of a router with random parameters. None: no rule."""
    routers = list(routers_of(skeleton).values())
    if len({type(router) for router in routers}) != 1:
        return None
    hidden_size = skeleton.config.get_text_config().hidden_size
    generator = torch.Generator().manual_seed(0)
    router = copy.deepcopy(routers[0]).to_empty(device="cpu").float().eval()
    for tensor in itertools.chain(router.parameters(), router.buffers()):
        spread = hidden_size**-0.5 if tensor.ndim == 2 else 1.0
        tensor.copy_(spread * torch.randn(tensor.shape, generator=generator))
    try:
        logits, weights, experts = router(torch.randn(PROBE_TOKENS, hidden_size, generator=generator))
    except (TypeError, ValueError):  # it takes other arguments, or gives other results
        return None
    if experts.dtype != torch.int64 or experts.shape != weights.shape:
        return None
    for scoring, normalised in itertools.product(("softmax", "sigmoid", "as given"), (True, False)):
        rule = GateRule(scoring, normalised)  # type: ignore[arg-type]
        if torch.allclose(rule.weights(router, logits, experts), weights, rtol=1e-4):
            return rule
    return None


class Tap:
    """One router's choices in the last forward pass, each [tokens, k]. A recomputed pass finds `forced` unchanged."""

    own: Tensor
    used: Tensor

    def __init__(self, rule: GateRule | None) -> None:
        self.rule = rule
        self.forced: Tensor | None = None  # -1 leaves a token to the router


def tap_routers(model: Any, rule: GateRule | None = None) -> dict[int, Tap]:
    """By the index of their block. Without a `rule`, nothing can be forced."""
    taps = {}
    for index, router in routers_of(model).items():
        taps[index] = Tap(rule)
        router.tap = taps[index]
        router.__class__ = _subclass(router.__class__, _route)
    return taps


def route_in_float32(skeleton: Any) -> bool:
    """Make the routers' products float32. False, with no change, if what follows them might not take that type."""
    routers = routers_of(skeleton)
    if routers and gate_rule(skeleton) is None:
        return False
    for router in routers.values():
        router.__class__ = _subclass(router.__class__, _in_float32)
    return True


class _Float32Products(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear:
            args = [None if tensor is None else tensor.float() for tensor in args]
        return function(*args, **(kwargs or {}))


def _in_float32(forward: Callable[..., Any], router: Any, hidden: Tensor) -> Any:
    with _Float32Products():
        return forward(router, hidden)


def _route(forward: Callable[..., Any], router: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits, weights, experts = forward(router, hidden)
    tap = router.tap
    tap.own = experts
    if tap.forced is not None:
        experts = torch.where(tap.forced < 0, experts, tap.forced)
        weights = tap.rule.weights(router, logits, experts).to(weights.dtype)
    tap.used = experts
    return logits, weights, experts


@cache
def _subclass(base: Any, wrapper: Callable[..., Any]) -> type[nn.Module]:
    """In place of a hook, which neither compiled blocks nor the native engine's kernels would notice."""

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return wrapper(base.forward, self, *arguments, **keywords)

    return type(base.__name__, (base,), {"forward": forward})
