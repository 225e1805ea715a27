"""Whether the actor's routers can be replayed, decided before any weights load."""

from verl_like.config import Config
from verl_like.config.replay import MODE
from verl_like.errors import InputError
from verl_like.models.routers import gate_rule, routers_of
from verl_like.models.source import ModelSource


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
