"""The tools, interactions and loops of a run. The driver builds them to check them, and each engine to use them."""

import inspect
import logging
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch.distributed import HashStore, Store

from verl_like.agents.guard import Guard
from verl_like.agents.interactions import load_interactions
from verl_like.agents.listing import building, entries
from verl_like.agents.loops import REGISTERED, AgentLoopBase
from verl_like.agents.tool_loop import SingleTurnLoop, ToolLoop
from verl_like.agents.tools import load_tools
from verl_like.config import Config
from verl_like.data.files import Record, without_nulls
from verl_like.data.prompts import Prompt
from verl_like.data.tokenizer import MARK, Tokenizer
from verl_like.errors import InputError
from verl_like.user_code import load_named

log = logging.getLogger(__name__)

KEY = "actor_rollout_ref.rollout.agent"
INTERACTION_METHODS = ("start_interaction", "generate_response", "finalize_interaction")


class Agents:
    def __init__(self, config: Config, tokenizer: Tokenizer, store: Store | None = None) -> None:
        """The engines count their calls in `store`, so that a cap holds over all of them."""
        self.config, self.tokenizer = config.rollout.multi_turn, tokenizer
        self.tools, self.interactions = load_tools(self.config), load_interactions(self.config)
        self.schemas = [tool.tool_schema.for_template() for tool in self.tools.values() if tool.tool_schema]
        guard = partial(Guard, config=self.config, store=store or HashStore())
        self.guards = {("tool", name): guard(name, getattr(tool, "config", {})) for name, tool in self.tools.items()}
        for name, user in self.interactions.items():
            own = getattr(user, "config", {})
            self.guards |= {(method, name): guard(f"interaction_{name}", own) for method in INTERACTION_METHODS}

        self._settings = config.as_omegaconf()
        rollout, data = self._settings.actor_rollout_ref.rollout, config.data
        rollout.prompt_length, rollout.response_length = data.max_prompt_length, data.max_response_length
        self._default = config.rollout.agent.default_agent_loop or ""
        self._loops: dict[str, tuple[type[AgentLoopBase], dict[str, Any]]] = {
            "single_turn_agent": (SingleTurnLoop, {}),
            "tool_agent": (ToolLoop, {}),
        }
        path = config.rollout.agent.agent_loop_config_path
        for place, entry in entries(path, f"{KEY}.agent_loop_config_path", None, "_target_"):
            with building(place):
                kind = load_named(entry.pop("_target_"), place)
                names = [entry.pop("name")] if "name" in entry else [n for n, k in REGISTERED.items() if k is kind]
                offered = {"config": self._settings, "tokenizer": tokenizer.backend, "processor": tokenizer.processor}
                takes = inspect.signature(kind.init_class).parameters
                everything = any(each.kind is each.VAR_KEYWORD for each in takes.values())
                kind.init_class(**{k: v for k, v in (offered | entry).items() if everything or k in takes})
                self._loops |= dict.fromkeys(names, (kind, entry))

    def check(self) -> None:
        """What can be known before any row is read."""
        if self._default not in self._loops:
            raise InputError(f"{KEY}.default_agent_loop={self._default} is none of {', '.join(self._loops)}.")
        for role in ["tool"] * bool(self.tools) + ["user"] * bool(self.interactions):
            self.tokenizer.after_turn([{"role": role, "content": MARK}])
        if self.tools and not self.tokenizer.shows_tools(self.schemas):
            log.warning("The chat template ignores tools, so only the prompts themselves can describe them.")
        if self.tools and self._default == "single_turn_agent":
            log.warning("Tools run only for rows whose agent_name is tool_agent: %s.default_agent_loop is set.", KEY)

    def name_for(self, record: Record) -> str:
        name = record.columns.get("agent_name") or self._default
        if name not in self._loops:
            raise record.error(f"its agent_name {name!r} is none of {', '.join(self._loops)}.")
        return name

    def tools_for(self, record: Record, is_chat: bool) -> list[dict[str, Any]]:
        """The schemas that a row's prompt shows. A row that its loop could not run is refused."""
        if self.name_for(record) != "tool_agent":
            return []
        if not is_chat:
            raise record.error("tool_agent needs a list of messages. For strings, set data.plain_prompts=user.")
        given = self._given(record, "interaction_kwargs")
        if self.interactions and self.interaction_name(given) not in self.interactions:
            raise record.error(f"extra_info.interaction_kwargs.name must be one of {', '.join(self.interactions)}.")
        if not self._given(record, "tools_kwargs") and record.mapping("extra_info").get("need_tools_kwargs"):
            raise record.error("extra_info.need_tools_kwargs is set, but extra_info.tools_kwargs is empty.")
        return self.schemas

    def interaction_name(self, given: dict[str, Any]) -> str:
        return given.get("name") or (next(iter(self.interactions)) if len(self.interactions) == 1 else "")

    def row_of(self, prompt: Prompt) -> dict[str, Any]:
        """What a loop's `run` gets."""
        lifted = {name: self._given(prompt.record, name) for name in ("tools_kwargs", "interaction_kwargs")}
        known = {
            "raw_prompt": prompt.content,
            "extra_info": prompt.extra_info,
            "index": prompt.extra_info.get("index", 0),
        }
        return prompt.record.columns | known | lifted

    def loop(self, name: str, session: Any) -> AgentLoopBase:
        kind, keywords = self._loops[name]
        settings, tokenizer = SimpleNamespace(config=self._settings), self.tokenizer
        return kind(settings, session, tokenizer.backend, tokenizer.processor, **keywords)

    @staticmethod
    def _given(record: Record, name: str) -> dict[str, Any]:
        value = record.columns.get(name) or record.mapping("extra_info").get(name) or {}
        if not isinstance(value, dict):
            raise record.error(f"extra_info.{name} must be an object, not {type(value).__name__}.")
        return without_nulls(value)
