"""Interactions: simulated users and environments. One speaks after each turn of the model that has no tool call."""

import uuid
from typing import Any

from verl_like.agents.listing import building, entries
from verl_like.config.agents import MultiTurnConfig
from verl_like.errors import InputError
from verl_like.user_code import load_named


class BaseInteraction:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.name: str = config.get("name", "interaction_agent")

    async def start_interaction(self, instance_id: str | None = None, **keywords: Any) -> str:
        return instance_id or uuid.uuid4().hex

    async def generate_response(
        self, instance_id: str, messages: list[dict[str, Any]], **keywords: Any
    ) -> tuple[bool, str, float | None, dict[str, Any]]:
        """Whether the episode ends, what the user says, a score for the turn, and anything further."""
        raise NotImplementedError

    async def calculate_score(self, instance_id: str, **keywords: Any) -> float:
        return 0.0

    async def finalize_interaction(self, instance_id: str, **keywords: Any) -> None:
        """At the end of the episode, however it ended."""


def load_interactions(config: MultiTurnConfig) -> dict[str, BaseInteraction]:
    interactions = {}
    key = "actor_rollout_ref.rollout.multi_turn.interaction_config_path"
    for place, entry in entries(config.interaction_config_path, key, "interaction", "class_name"):
        with building(place):
            interaction_class = load_named(entry["class_name"], place)
            name = entry.get("name") or interaction_class.__name__.removesuffix("Interaction").lower()
            if name in interactions:
                raise InputError(f"{place}: two interactions are named {name}.")
            interactions[name] = interaction_class(config=(entry.get("config") or {}) | {"name": name})
    return interactions
