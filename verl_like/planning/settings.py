"""How settings are read for the hardware at hand, where the models and the engine read them alike."""

from verl_like.config import Config
from verl_like.planning.plan import Hardware

ROLES = "actor_rollout_ref"
ROLLOUT = f"{ROLES}.rollout"


def compute_dtype(config: Config, hardware: Hardware) -> str:
    if config.actor.fsdp_config.dtype:
        return config.actor.fsdp_config.dtype
    return "bfloat16" if hardware.has_bfloat16 else "float32"


def group_size(key: str, wanted: int, ranks: int, notes: list[str]) -> int:
    """The largest size up to `wanted` that divides the ranks. A change is added to `notes`."""
    size = min(wanted, ranks)
    while ranks % size:
        size -= 1
    if size != wanted:
        notes.append(f"{key}={wanted} does not divide {ranks} device(s); using {size}.")
    return size


def setting_or(setting: bool | None, choice: bool) -> bool:
    """The user's setting wins over the planner's choice."""
    return choice if setting is None else setting
