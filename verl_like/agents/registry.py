"""The agent loops of a run, and their toolbox. The driver builds them to check them, each engine to use them."""

import contextlib
import inspect
import logging
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch.distributed import HashStore, Store

from verl_like.agents.endpoint.images import with_data_urls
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

if TYPE_CHECKING:
    from verl_like.agents.endpoint.programs import Programs

log = logging.getLogger(__name__)

KEY = "actor_rollout_ref.rollout.agent"


@dataclass(frozen=True)
class _LoopSpec:
    loop_class: type[AgentLoopBase]
    keywords: dict[str, Any] = field(default_factory=dict)  # the rest of its entry in the YAML file


class Agents:
    def __init__(self, config: Config, tokenizer: Tokenizer, store: Store | None = None, holder: str = "") -> None:
        """`store` is the one that all engines share. `holder` names this engine, with the same name after a restart."""
        self.toolbox = Toolbox(config, tokenizer, store or HashStore(), holder)
        self._tokenizer = tokenizer
        self._settings = config.as_omegaconf()
        self._settings.actor_rollout_ref.rollout.prompt_length = config.data.max_prompt_length
        self._settings.actor_rollout_ref.rollout.response_length = config.data.max_response_length
        self._program_names = tuple(config.rollout.agent.programs)
        self._default = config.rollout.agent.default_agent_loop or ""
        self._loops = {"single_turn_agent": _LoopSpec(SingleTurnLoop), "tool_agent": _LoopSpec(ToolLoop)}
        path = config.rollout.agent.agent_loop_config_path
        for place, entry in entries(path, f"{KEY}.agent_loop_config_path", None, "_target_"):
            with building(place):
                self._add_loop(entry, place)
        self._programs = self._add_programs(config) if self._program_names else None

    @property
    def in_a_call(self) -> bool:
        """Of a tool, or of a user's agent. Calls have deadlines, so waiting for one is no stall."""
        return self.toolbox.in_a_call or bool(self._programs and self._programs.running)

    def start(self) -> None:
        """Before the first episode. It starts the processes of users' agents, which `close` ends."""
        if self._programs:
            self._programs.start()

    def close(self) -> None:
        if self._programs:
            self._programs.close()

    def _add_programs(self, config: Config) -> "Programs":
        from verl_like.agents.endpoint.programs import ProgramLoop, Programs  # only these runs need an HTTP server

        programs = Programs(config)
        for name in self._program_names:
            self._loops[name] = _LoopSpec(ProgramLoop, {"programs": programs})
        return programs

    def _add_loop(self, entry: dict[str, Any], place: str) -> None:
        loop_class = load_named(entry.pop("_target_"), place)
        if "name" in entry:
            names = [entry.pop("name")]
        else:
            names = [name for name, registered in REGISTERED.items() if registered is loop_class]
        offered = {"config": self._settings, "tokenizer": self._tokenizer.backend}
        offered |= {"processor": self._tokenizer.processor} | entry
        parameters = inspect.signature(loop_class.init_class).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            offered = {name: value for name, value in offered.items() if name in parameters}
        loop_class.init_class(**offered)
        for name in names:
            self._loops[name] = _LoopSpec(loop_class, entry)

    def check(self) -> None:
        """What can be known before any row is read."""
        if self._default not in self._loops:
            raise InputError(f"{KEY}.default_agent_loop={self._default} is none of {', '.join(self._loops)}.")
        with contextlib.closing(self):
            self.start()
        # `after_turn` raises if the template cannot show such a reply.
        if self.toolbox.interactions:
            self._tokenizer.after_turn([{"role": "user", "content": MARK}])
        if not self.toolbox.tools:
            return
        self._tokenizer.after_turn([{"role": "tool", "content": MARK}])
        self.toolbox.parser.warn_of_an_unknown_format()
        if not self._tokenizer.shows_tools(self.toolbox.schemas({})):
            log.warning("The chat template ignores tools, so only the prompts themselves can describe them.")
        if self._default in ("single_turn_agent", *self._program_names):
            log.warning("Tools run only for rows whose agent_name is tool_agent. The default is %s.", self._default)

    def name_for(self, record: Record) -> str:
        name = record.columns.get("agent_name") or self._default
        if name not in self._loops:
            raise record.error(f"its agent_name {name!r} is none of {', '.join(self._loops)}.")
        return name

    def tools_for(self, record: Record, is_chat: bool) -> list[dict[str, Any]]:
        """The schemas that a row's prompt shows. A row that its loop could not run is refused."""
        name = self.name_for(record)
        if name in self._program_names and self._tokenizer.processor and not is_chat:
            raise record.error("an agent of a vision model needs a list of messages. Set data.plain_prompts=user.")
        if name != "tool_agent":
            return []
        if not is_chat:
            raise record.error("tool_agent needs a list of messages. For strings, set data.plain_prompts=user.")
        extra_info = record.mapping("extra_info")
        interactions = self.toolbox.interactions
        interaction = self.toolbox.interaction_name(_keywords(record, "interaction_kwargs"))
        if interactions and interaction not in interactions:
            raise record.error(f"extra_info.interaction_kwargs.name must be one of {', '.join(interactions)}.")
        if not _keywords(record, "tools_kwargs") and extra_info.get("need_tools_kwargs"):
            raise record.error("extra_info.need_tools_kwargs is set, but extra_info.tools_kwargs is empty.")
        self._check_selection(record, extra_info.get("tool_selection"))
        return self.toolbox.schemas(extra_info)

    def _check_selection(self, record: Record, selection: Any) -> None:
        names = list(self.toolbox.tools)
        if not selection or not names:
            return
        if not isinstance(selection, list) or any(name not in names for name in selection):
            raise record.error(
                f"extra_info.tool_selection must list some of the tools {', '.join(names)}, not {selection!r:.100}."
            )

    def as_given_to_its_loop(self, prompt: Prompt) -> Prompt:
        """An agent may leave the row's images out of a call, or add others before them. So it sends them itself."""
        if prompt.images and self.name_for(prompt.record) in self._program_names:
            return replace(prompt, content=with_data_urls(prompt), images=None)
        return prompt

    def row_of(self, prompt: Prompt) -> dict[str, Any]:
        """What a loop's `run` gets."""
        return prompt.record.columns | {
            "raw_prompt": prompt.content,
            "extra_info": prompt.extra_info,
            "index": prompt.extra_info.get("index", 0),
            "tools_kwargs": _keywords(prompt.record, "tools_kwargs"),
            "interaction_kwargs": _keywords(prompt.record, "interaction_kwargs"),
        }

    def loop(self, name: str, session: Any) -> AgentLoopBase:
        spec = self._loops[name]
        trainer_config = SimpleNamespace(config=self._settings)
        tokenizer = self._tokenizer
        return spec.loop_class(trainer_config, session, tokenizer.backend, tokenizer.processor, **spec.keywords)


def _keywords(record: Record, name: str) -> dict[str, Any]:
    """From a column of this name, or else from `extra_info`."""
    value = record.columns.get(name) or record.mapping("extra_info").get(name) or {}
    if not isinstance(value, dict):
        raise record.error(f"extra_info.{name} must be an object, not {type(value).__name__}.")
    return without_nulls(value)
