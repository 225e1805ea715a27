"""The tools and simulated users that an episode can call."""

from functools import partial
from typing import Any

from torch.distributed import Store

from verl_like.agents.guard import Guard
from verl_like.agents.interactions import load_interactions
from verl_like.agents.tools import load_tools
from verl_like.config.agents import MultiTurnConfig
from verl_like.data.tokenizer import Tokenizer

INTERACTION_METHODS = ("start_interaction", "generate_response", "finalize_interaction")


class Toolbox:
    def __init__(self, config: MultiTurnConfig, tokenizer: Tokenizer, store: Store) -> None:
        """The engines count their calls in `store`, so that a cap holds over all of them."""
        self.config = config
        self.tokenizer = tokenizer
        self.tools = load_tools(config)
        self.interactions = load_interactions(config)
        self.schemas = [tool.tool_schema.for_template() for tool in self.tools.values() if tool.tool_schema]
        self.guards: dict[tuple[str, str], Guard] = {}
        guard = partial(Guard, config=config, store=store)
        for name, tool in self.tools.items():
            self.guards["tool", name] = guard(name, getattr(tool, "config", {}))
        for name, user in self.interactions.items():
            for method in INTERACTION_METHODS:
                self.guards[method, name] = guard(f"interaction_{name}", getattr(user, "config", {}))

    def interaction_name(self, interaction_kwargs: dict[str, Any]) -> str:
        """A row need not name the interaction if there is only one."""
        if name := interaction_kwargs.get("name"):
            return name
        return next(iter(self.interactions)) if len(self.interactions) == 1 else ""
