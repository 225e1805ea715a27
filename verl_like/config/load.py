"""From `key: value` pairs, in any of verl's spellings, to a checked `Config`."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, get_origin

from pydantic import ValidationError

from verl_like.config import replay
from verl_like.config.checks import check
from verl_like.config.inheritance import inherited, note_inheritance
from verl_like.config.interpolation import HYDRA_DEFAULTS, interpolate, is_interpolated
from verl_like.config.keys import Dialect, covers
from verl_like.config.megatron_keys import layout_line
from verl_like.config.mistakes import is_mistaken, keys_below, why_unknown
from verl_like.config.schema import Config
from verl_like.config.secrets import Secrets, variables_named_in
from verl_like.config.tree import fields, flatten, nest
from verl_like.config.verl_keys import PPO, translated
from verl_like.errors import InputError

__all__ = ["fields", "flatten", "load_config", "load_part"]

log = logging.getLogger(__name__)
# The command line has obeyed these, or `${hydra:...}` reads them.
READ_HYDRA_KEYS = (
    *HYDRA_DEFAULTS, "hydra.runtime", "hydra.job.env_set", "hydra.job.config", "hydra.sweeper.params",
    "hydra.searchpath",
)  # fmt: skip


@dataclass
class _Sorted:
    """The given keys, by what becomes of them."""

    values: dict[str, Any] = field(default_factory=dict)  # in the schema's spelling
    as_written: dict[str, str] = field(default_factory=dict)  # the user's spelling of each
    megatron_layout: str | None = None  # a line for the console
    own_keys: list[str] = field(default_factory=list)
    without_effect: dict[str, list[str]] = field(default_factory=dict)  # by reason


def load_config(settings: Mapping[str, Any], dialect: Dialect = PPO) -> Config:
    """Check `settings`, given by dotted keys or as nested mappings. The last value of a key wins.

    A key that starts with `+` may be the user's own.
    """
    with _without_secrets(settings):
        config, keys = _parse(settings, dialect)
        note_inheritance(config, keys.values)
        check(config)
        replay.check(config)
    if keys.megatron_layout:
        log.info(keys.megatron_layout)
    for reason, ignored in keys.without_effect.items():
        log.info("No effect: %s (%s).", ", ".join(ignored), reason)
    if keys.own_keys:
        log.warning("Not settings, and kept only for your own code: %s.", ", ".join(keys.own_keys))
    return config


def load_part(settings: Mapping[str, Any]) -> Config:
    """For commands that read only some sections: each key is checked, but not whether they make a whole run."""
    with _without_secrets(settings):
        config, _ = _parse(settings, PPO)
    return config


@contextmanager
def _without_secrets(settings: Mapping[str, Any]) -> Iterator[None]:
    """Errors quote the values that are wrong."""
    try:
        yield
    except InputError as error:
        raise InputError(Secrets.of(settings).hidden_in(str(error))) from None


def _parse(settings: Mapping[str, Any], dialect: Dialect) -> tuple[Config, _Sorted]:
    added = {key.lstrip("+") for key, _ in flatten(settings) if key.startswith("+")}
    given = {key.lstrip("+"): value for key, value in flatten(settings)}
    given = _with_list_items_set(given, dialect)
    pending = [key for key, value in given.items() if is_interpolated(key, value) and not covers("hydra", key)]
    config = dialect.schema()
    # A value may refer to an unset key that follows from others. The first pass settles those for the second.
    for _ in range(2 if pending else 1):
        resolved = (
            interpolate(pending, given, dict(flatten(config.model_dump(mode="json"))), dialect) if pending else {}
        )
        keys = _sort(dict(flatten(given | resolved)), added, dialect)
        config = _validate(keys.values, keys.as_written, dialect)
        config = _validate(inherited(config, keys.values), keys.as_written, dialect)
    config.note_variables(variables_named_in(given.values()))
    return config, keys


def _sort(given: dict[str, Any], added: Collection[str], dialect: Dialect) -> _Sorted:
    """`added` are the keys that came with a `+`."""
    keys = _Sorted(megatron_layout=layout_line(given))
    for key, value in translated(given).items():
        name = dialect.canonical(key)
        rule = dialect.rule_for(name)
        if any(covers(prefix, key) for prefix in READ_HYDRA_KEYS):
            continue
        if rule:
            if rule.harmless is not None and value not in rule.harmless:
                raise InputError(f"{key}={value}: {rule.reason}.")
            keys.without_effect.setdefault(rule.reason, []).append(key)
        elif value is None and (_is_free_form(name, dialect) or keys_below(name, dialect)):
            continue  # as in verl, null leaves a group at its defaults
        elif _is_field(name, dialect):
            keys.values[name] = value
            keys.as_written[name] = key
        elif any(covers(prefix, key) for prefix in added) and not is_mistaken(key, dialect):
            keys.own_keys.append(key)
            keys.values[key] = value
        else:
            raise InputError(why_unknown(key, dialect))
    return keys


def _is_free_form(key: str, dialect: Dialect) -> bool:
    """Whether it is a field that holds any keys below it."""
    schema_field = fields(dialect.schema).get(key)
    return schema_field is not None and get_origin(schema_field.annotation) is dict


def _is_field(key: str, dialect: Dialect) -> bool:
    groups_above = (key[:end] for end, character in enumerate(key) if character == ".")
    return key in fields(dialect.schema) or any(_is_free_form(group, dialect) for group in groups_above)


def _with_list_items_set(given: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    """A key such as `optim.betas.1` changes one item of a list that is given before it, or of the default."""
    settings: dict[str, Any] = {}
    for key, value in given.items():
        list_key, _, index = key.rpartition(".")
        schema_field = fields(dialect.schema).get(dialect.canonical(list_key))
        items = settings.get(list_key, schema_field.default if schema_field else None)
        if not (index.isdecimal() and isinstance(items, list | tuple)):
            settings[key] = value
        elif int(index) >= len(items):
            raise InputError(f"{key}: the list has {len(items)} item(s), counted from 0.")
        else:
            settings[list_key] = list(items)
            settings[list_key][int(index)] = value
    return settings


def _validate(values: Mapping[str, Any], as_written: Mapping[str, str], dialect: Dialect) -> Config:
    try:
        return dialect.schema.model_validate(nest(values))
    except ValidationError as error:
        raise InputError(_explained(error, values, as_written)) from None


def _explained(error: ValidationError, values: Mapping[str, Any], as_written: Mapping[str, str]) -> str:
    """One line for each setting, as the user wrote it."""
    problems = defaultdict(list)
    for problem in error.errors():
        location = ".".join(map(str, problem["loc"]))
        key = next((key for key in values if covers(key, location)), location)
        value = values.get(key, problem["input"])
        text = problem["msg"].replace("Input ", "it ").removeprefix("Value error, ")
        if isinstance(value, str) and ("," in value or value.startswith("range(")):
            text += " (to sweep over values, add -m)"
        problems[f"{as_written.get(key, key)}={value}"].append(text)
    return "\n".join(f"{setting}: {'; and '.join(dict.fromkeys(texts))}." for setting, texts in problems.items())
