"""Whether the actor's routers can be replayed, and the engine can report, decided before any weights load."""

from verl_like.config import Config
from verl_like.config.replay import MASK, MODE
from verl_like.errors import InputError
from verl_like.models.routers import gate_rule, routers_of
from verl_like.models.source import ModelSource

REPORT_ROUTES = ("native", "vllm")


def check_replay(config: Config, policy: ModelSource) -> None:
    mode = config.actor.router_replay.mode
    if mode == "disabled":
        return
    skeleton = policy.skeleton()
    routers = routers_of(skeleton)
    if not routers:
        raise InputError(f"{MODE}={mode} needs a mixture of experts, and no router was found in {policy.path}.")
    if gate_rule(skeleton) is None:
        name = type(next(iter(routers.values()))).__name__
        raise InputError(
            f"{MODE}={mode} cannot be used with {policy.path}: its {name} does not weigh the chosen experts by a "
            "softmax or a sigmoid in a way that can be replayed. Remove the key."
        )


def check_engine_reports(config: Config, engine: str) -> None:
    if config.rollout.enable_rollout_routing_replay and engine not in REPORT_ROUTES:
        raise InputError(
            f"{MODE}={config.actor.router_replay.mode} needs the engine's routes, which the {engine} engine does not "
            f"report. Use R2, or one of the engines {', '.join(REPORT_ROUTES)}."
        )
    if config.rollout.keep_sampling_mask and engine == "sglang":
        raise InputError(f"{MASK} needs the ids that the engine kept, which SGLang does not report.")
