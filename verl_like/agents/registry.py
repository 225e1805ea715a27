"""The agent loops of a run, and their toolbox. The driver builds them to check them, each engine to use them."""

import inspect
import logging
from types import SimpleNamespace
from typing import Any

from torch.distributed import HashStore, Store

from verl_like.agents.listing import building, entries
from verl_like.agents.loops import REGISTERED, AgentLoopBase
from verl_like.agents.tool_loop import SingleTurnLoop, ToolLoop
from verl_like.agents.toolbox import Toolbox
from verl_like.config import Config
from verl_like.data.files import Record, without_nulls
from verl_like.data.prompts import Prompt
from verl_like.data.tokenizer import MARK, Tokenizer
from verl_like.errors import InputError
from verl_like.user_code import load_named

log = logging.getLogger(__name__)

KEY = "actor_rollout_ref.rollout.agent"


class Agents:
    def __init__(self, config: Config, tokenizer: Tokenizer, store: Store | None = None) -> None:
        """`store` is the one that all engines share."""
        self.toolbox = Toolbox(config.rollout.multi_turn, tokenizer, store or HashStore())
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
        for role in ["tool"] * bool(self.toolbox.tools) + ["user"] * bool(self.toolbox.interactions):
            self.toolbox.tokenizer.after_turn([{"role": role, "content": MARK}])
        if self.toolbox.tools and not self.toolbox.tokenizer.shows_tools(self.toolbox.schemas):
            log.warning("The chat template ignores tools, so only the prompts themselves can describe them.")
        if self.toolbox.tools and self._default == "single_turn_agent":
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
        if self.toolbox.interactions and self.toolbox.interaction_name(given) not in self.toolbox.interactions:
            names = ", ".join(self.toolbox.interactions)
            raise record.error(f"extra_info.interaction_kwargs.name must be one of {names}.")
        if not self._given(record, "tools_kwargs") and record.mapping("extra_info").get("need_tools_kwargs"):
            raise record.error("extra_info.need_tools_kwargs is set, but extra_info.tools_kwargs is empty.")
        return self.toolbox.schemas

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
        settings, tokenizer = SimpleNamespace(config=self._settings), self.toolbox.tokenizer
        return kind(settings, session, tokenizer.backend, tokenizer.processor, **keywords)

    @staticmethod
    def _given(record: Record, name: str) -> dict[str, Any]:
        value = record.columns.get(name) or record.mapping("extra_info").get(name) or {}
        if not isinstance(value, dict):
            raise record.error(f"extra_info.{name} must be an object, not {type(value).__name__}.")
        return without_nulls(value)
