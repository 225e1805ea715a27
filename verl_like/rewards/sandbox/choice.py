"""The sandbox that the settings ask for."""

from verl_like.config.reward_services import SandboxConfig
from verl_like.errors import InputError
from verl_like.rewards.background import in_background
from verl_like.rewards.outcome import Outage
from verl_like.rewards.sandbox.fusion import FusionSandbox
from verl_like.rewards.sandbox.local import LocalSandbox
from verl_like.rewards.sandbox.programs import Sandbox

KEY = "reward.sandbox_fusion.url"


def sandbox_of(config: SandboxConfig, patience: float, key: str = KEY) -> Sandbox:
    """It starts nothing yet. A server gets `patience` seconds for a program, and `key` is the setting that names it."""
    if config.url:
        return FusionSandbox(config, patience, key)
    return LocalSandbox(config, key)


def check_sandbox(sandbox: Sandbox) -> None:
    try:
        in_background(sandbox.check()).result()
    except Outage as error:
        raise InputError(f"Code cannot be run: {error}.") from None
