"""The tools and simulated users that an episode can call."""

from collections.abc import Sequence
from typing import Any

from torch.distributed import Store

from verl_like.agents.formats.parser import ToolCallParser
from verl_like.agents.interactions import load_interactions
from verl_like.agents.limits import CallLimits
from verl_like.agents.tools import BaseTool, load_tools
from verl_like.config import Config
from verl_like.data.tokenizer import Messages, Tokenizer

INTERACTION_METHODS = ("start_interaction", "generate_response", "finalize_interaction")


class Toolbox:
    def __init__(self, config: Config, tokenizer: Tokenizer, store: Store, holder: str = "") -> None:
        """The engines count their calls in `store`, so that a cap holds over all of them. `holder` names this one."""
        self.config = config.rollout.multi_turn
        self.skip_special_tokens = config.reward.skip_special_tokens
        self.tokenizer = tokenizer
        self.parser = ToolCallParser(tokenizer, self.config)
        self.tools = load_tools(self.config)
        self._schemas = {name: tool.tool_schema.for_template() for name, tool in self.tools.items() if tool.tool_schema}
        self.interactions = load_interactions(self.config)
        # By "tool" or an interaction's method, and by name.
        self.limits: dict[tuple[str, str], CallLimits] = {}
        for name, tool in self.tools.items():
            self.limits["tool", name] = CallLimits(name, getattr(tool, "config", {}), self.config, store, holder)
        for name, interaction in self.interactions.items():
            its_config = getattr(interaction, "config", {})
            for method in INTERACTION_METHODS:
                self.limits[method, name] = CallLimits(f"interaction_{name}", its_config, self.config, store, holder)

    @property
    def in_a_call(self) -> bool:
        """Calls have deadlines, so waiting for one is no stall."""
        return any(limits.pending for limits in self.limits.values())

    def selected(self, extra_info: dict[str, Any]) -> dict[str, BaseTool]:
        """The tools of a row: those that its `tool_selection` names, or else all."""
        names = extra_info.get("tool_selection")
        if not names or not self.tools:
            return self.tools
        return {name: self.tools[name] for name in names}

    def schemas(self, extra_info: dict[str, Any]) -> list[dict[str, Any]]:
        """Of a row's tools, for the chat template."""
        return [self._schemas[name] for name in self.selected(extra_info)]

    def interaction_name(self, interaction_kwargs: dict[str, Any]) -> str:
        """A row need not name the interaction if there is only one."""
        if interaction_kwargs.get("name"):
            return interaction_kwargs["name"]
        return next(iter(self.interactions)) if len(self.interactions) == 1 else ""

    def ids_after(self, turn_ids: Sequence[int], replies: Messages, **template_arguments: Any) -> list[int]:
        """What follows a turn of the model, up to the start of its next one. An image has one placeholder."""
        tokenizer = self.tokenizer
        shown = [dict(reply) for reply in replies]
        for reply in shown:
            # As in verl, the template is not told the tools' names, unless it needs them.
            if not tokenizer.replies_need_calls or not reply.get("name"):
                reply.pop("name", None)
        ids = tokenizer.after_turn(shown, **template_arguments)
        if len(turn_ids) and turn_ids[-1] in tokenizer.stop_ids:
            return ids
        # A stop string ended the turn, or one of `stop_token_ids`.
        terminator = self.terminator_before(replies[0]["role"])
        return ids if list(turn_ids[-1:]) == terminator[-1:] else terminator + ids

    def terminator_before(self, role: str) -> list[int]:
        """The ids with which the template ends a turn of the model when a message of this role follows."""
        return self.tokenizer.encode([self.tokenizer.terminator_before(role)], [True])[0]
