"""From the arguments of a Python call to the settings that a command would have been given."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from verl_like.api import given_code, given_data
from verl_like.config import Config
from verl_like.config.keys import Dialect, expand
from verl_like.config.tree import fields, flatten, replaced
from verl_like.errors import InputError
from verl_like.user_code import GIVEN_PREFIX, GivenCode

# A setting in one of these groups may be given by its last part alone. The first group that has the name takes it.
SHORT_NAMES_FROM = expand(
    "{data,trainer,algorithm,A.rollout,A.actor,A.actor.optim,A.actor.policy_loss,A.model,A.rollout.multi_turn,"
    "reward.custom_reward_function,reward,A.rollout.agent}"
)
TOO_VAGUE = ("name", "path", "enable", "format", "weights")
MAY_BE_FUNCTIONS = expand("{algorithm.adv_estimator,A.actor.policy_loss.loss_mode}")
REWARD = "reward.custom_reward_function"
AGENT = "actor_rollout_ref.rollout.agent"
MULTI_TURN = "actor_rollout_ref.rollout.multi_turn"


class Arguments:
    """`settings` has a stand-in for each function and set of rows. `complete` puts the real ones in their place."""

    def __init__(self, dialect: Dialect) -> None:
        self.settings: dict[str, Any] = {}
        self._dialect = dialect
        self._code: dict[str, GivenCode] = {}
        self._rows: dict[str, tuple[str, Any]] = {}  # by key: the argument's name, and its rows

    def value_of(self, key: str) -> Any:
        """What the caller gave for a key of the schema, in any spelling."""
        values = [value for name, value in self.settings.items() if self._dialect.canonical(name.lstrip("+")) == key]
        return values[-1] if values else None

    def add_model(self, model: Any) -> None:
        if isinstance(model, str | os.PathLike):
            self.settings["actor_rollout_ref.model.path"] = os.fspath(model)
        elif model is not None:
            raise InputError(
                f"model must be a folder or a hub id, not {type(model).__name__}. The workers load it themselves; "
                "store a model that is in memory with save_pretrained, and its tokenizer too."
            )

    def add_data(self, key: str, argument: str, data: Any) -> None:
        if data is None:
            return
        names = given_data.file_names(data)
        if names is None:
            self._rows[key] = (argument, data)
        self.settings[key] = names or [GIVEN_PREFIX + argument]

    def add_reward(self, reward: Any, weights: Sequence[float] | None) -> None:
        if isinstance(reward, Mapping):  # the group of settings of that name
            self.add_settings({"reward": reward})
        elif isinstance(reward, str | os.PathLike):
            path, _, name = os.fspath(reward).rpartition(":")
            if path and name.isidentifier():
                self.settings |= {f"{REWARD}.path": path, f"{REWARD}.name": name}
            else:
                self.settings[f"{REWARD}.path"] = os.fspath(reward)
        elif reward is not None:
            functions = given_code.named(_listed(reward), "reward")
            self._add_code(f"{REWARD}.path", given_code.pack(functions, "reward", for_other_nodes=False))
            self.settings[f"{REWARD}.name"] = list(functions)
        if weights is not None:
            self.add_settings({f"{REWARD}.weights": weights})

    def add_tools(self, tools: Any) -> None:
        if isinstance(tools, str | os.PathLike):
            key = "function_tool_path" if Path(tools).suffix == ".py" else "tool_config_path"
            self.settings[f"{MULTI_TURN}.{key}"] = os.fspath(tools)
        elif tools:
            functions = given_code.named(_listed(tools), "tools")
            marked = {name: given_code.as_tool(function, name) for name, function in functions.items()}
            self._add_code(f"{MULTI_TURN}.function_tool_path", given_code.pack(marked, "tools", for_other_nodes=True))

    def add_agent(self, agent: Any, environment: Any) -> None:
        if isinstance(agent, Mapping):  # the group of settings of that name
            self.add_settings({AGENT: agent})
        else:
            self._add_program(f"{AGENT}.function", "agent", agent)
        self._add_program(f"{AGENT}.environment", "environment", environment)

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        for name, given in settings.items():
            for key, value in flatten(dict.fromkeys(self._keys_for(name), given)):
                ours = self._dialect.canonical(key.lstrip("+"))
                if ours in self._code or ours in self._rows:
                    raise InputError(f"{key} is given twice: as an argument, and as a setting.")
                if callable(value) and ours in MAY_BE_FUNCTIONS:
                    self._add_function(ours, value)
                else:
                    self.settings[key] = _plain(key, value)

    def complete(self, config: Config, folder: Path) -> Config:
        """Rows that are in memory are written into `folder`."""
        for key, code in self._code.items():
            config = replaced(config, key, code)
        for key, (argument, rows) in self._rows.items():
            config = replaced(config, key, (str(given_data.write_rows(rows, argument, folder)),))
        return config

    def _keys_for(self, name: str) -> list[str]:
        if name in TOO_VAGUE:
            return [name]
        keys = [f"{group}.{name}" for group in SHORT_NAMES_FROM]
        keys = [key for key in keys if key in fields(self._dialect.schema)]
        if name == "seed":  # of the data's order, and of sampling
            return [key for key in keys if not self._dialect.rule_for(key)]
        return keys[:1] or [name]

    def _add_program(self, key: str, argument: str, program: Any) -> None:
        if isinstance(program, str):
            self.settings[key] = program
        elif callable(program):
            code = given_code.pack({argument: program}, f"{argument}:{argument}", for_other_nodes=True)
            self._add_code(key, code)
        elif program is not None:
            raise InputError(f'{argument} must be a function, a class or "FILE.py:NAME", not {type(program).__name__}.')

    def _add_function(self, key: str, function: Any) -> None:
        argument = key.rpartition(".")[2]
        functions = given_code.named([function], argument)
        (name,) = functions
        self._add_code(key, given_code.pack(functions, f"{argument}:{name}", for_other_nodes=True))

    def _add_code(self, key: str, code: GivenCode) -> None:
        self._code[key] = code
        self.settings[key] = str(code)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _plain(key: str, value: Any) -> Any:
    """As a command line or a YAML file could have given it."""
    if hasattr(value, "tolist"):  # numpy's numbers and arrays
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: _plain(key, item) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_plain(key, item) for item in value]
    raise InputError(
        f"{key}: a setting holds text, numbers, lists and dicts, and not a {type(value).__name__}. A reward or a tool "
        "can use any object as a closure."
    )
