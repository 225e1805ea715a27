"""The keys under verl's `distillation` that are no fields of the schema."""

from typing import Any

from verl_like.config.distillation_checks import OWN_POOL
from verl_like.config.keys import Rule, covers

ALL_KEYS = "distillation.<any key>"

WITHOUT_EFFECT = (
    Rule("distillation.{nnodes,n_gpus_per_node}", OWN_POOL),
    Rule(ALL_KEYS, "distillation.enabled is not true"),
)


def translated(given: dict[str, Any]) -> dict[str, Any]:
    """While distillation is off, its keys are not read. A dump of verl's settings has all of them."""
    if str(given.get("distillation.enabled")).lower() not in ("none", "false", "0"):
        return given
    others = {key: value for key, value in given.items() if not covers("distillation", key)}
    unread = given.keys() - others.keys() - {"distillation.enabled"}
    return others | {ALL_KEYS: None} if unread else others
