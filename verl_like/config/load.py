"""From `key: value` pairs, in any of verl's spellings, to a checked `Config`."""

import difflib
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, get_origin

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from verl_like.config.checks import check
from verl_like.config.inheritance import inherited
from verl_like.config.keys import Dialect, covers
from verl_like.config.schema import Config
from verl_like.config.section import Section
from verl_like.config.verl_keys import PPO, translated
from verl_like.errors import InputError

log = logging.getLogger(__name__)

MISSPELT_FROM = 0.85  # likeness of an own key's last part, or of its whole path, to one of ours


def load_config(settings: Mapping[str, Any], dialect: Dialect = PPO) -> Config:
    """Check `settings`, given by dotted keys or as nested mappings. The last value of a key wins.

    A key that starts with `+` may be the user's own.
    """
    config, unread = _parsed(settings, dialect)
    check(config)
    for reason, keys in unread.items():
        if reason is None:
            log.warning("Not settings, and kept only for your own code: %s.", ", ".join(keys))
        else:
            log.info("No effect: %s (%s).", ", ".join(keys), reason)
    return config


def load_part(settings: Mapping[str, Any]) -> Config:
    """For commands that read only some sections: each key is checked, but not whether they make a whole run."""
    return _parsed(settings, PPO)[0]


def _parsed(settings: Mapping[str, Any], dialect: Dialect) -> tuple[Config, dict[str | None, list[str]]]:
    """Also the keys that the trainer does not read, by reason; the user's own have none."""
    added = {key.lstrip("+") for key, _ in flatten(settings) if key.startswith("+")}
    given = {key.lstrip("+"): value for key, value in flatten(settings)}
    kept, spelt = {}, {}
    unread: dict[str | None, list[str]] = defaultdict(list)
    for key, value in translated(_interpolate(given, dialect)).items():
        name = dialect.canonical(key)
        rule = dialect.rule_for(name)
        if rule and rule.harmless is not None and value not in rule.harmless:
            raise InputError(f"{key}={value}: {rule.reason}.")
        if rule:
            unread[rule.reason].append(key)
        elif value is None and (_is_free_form(name, dialect) or _keys_below(name, dialect)):
            continue  # as in verl, null leaves a group at its defaults
        elif not _is_field(name, dialect):
            if key not in added or _is_mistaken(key, dialect):
                raise InputError(_unknown(key, dialect))
            unread[None].append(key)
            kept[key] = value
        else:
            kept[name], spelt[name] = value, key
    config = _validate(kept, spelt, dialect)
    return _validate(inherited(config, dict(flatten(config.model_dump())), kept.keys()), spelt, dialect), unread


@cache
def fields(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Every working key, in the schema's order."""
    found = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            found.update(fields(type(field.default), f"{prefix}{name}."))
        else:
            found[prefix + name] = field
    return found


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *path, leaf = key.split(".")
        node = tree
        for part in path:
            if not isinstance(node.get(part), dict):
                node[part] = {}
            node = node[part]
        node[leaf] = value
    return tree


def _is_free_form(key: str, dialect: Dialect) -> bool:
    field = fields(dialect.schema).get(key)
    return field is not None and get_origin(field.annotation) is dict


def _keys_below(group: str, dialect: Dialect) -> list[str]:
    return [name for name in fields(dialect.schema) if name.startswith(group + ".")]


def _is_field(key: str, dialect: Dialect) -> bool:
    above = (key[:end] for end, character in enumerate(key) if character == ".")
    return key in fields(dialect.schema) or any(_is_free_form(group, dialect) for group in above)


def _interpolate(flat: dict[str, Any], dialect: Dialect) -> dict[str, Any]:
    """Resolve `${...}` against the given values and the defaults."""
    pending = [key for key, value in flat.items() if "${" in str(value) and not key.endswith("chat_template")]
    if not pending:
        return flat
    known = dict(flatten(dialect.schema().model_dump(mode="json")))
    known |= {dialect.canonical(key): value for key, value in flat.items() if key not in pending}
    known |= {old: known[new] for old, new in dialect.spellings.items() if new in known}
    known |= flat
    resolved, key = dict(flat), pending[0]
    try:
        tree = OmegaConf.create(_nest({k: v for k, v in known.items() if not k.endswith("chat_template")}))
        for key in pending:
            value = OmegaConf.select(tree, key)
            resolved[key] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException as error:
        raise InputError(f"{key}={flat[key]}: {str(error).splitlines()[0]}.") from None
    return dict(flatten(resolved))


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()


def _nearest(key: str, dialect: Dialect) -> str:
    working = [name for name in fields(dialect.schema) if not dialect.rule_for(name)]
    leaf = key.rpartition(".")[2]
    return max(
        [*working, *dialect.spellings, *dialect.rules],
        key=lambda name: _likeness(key, name) + _likeness(leaf, name.rpartition(".")[2]),
    )


def _is_mistaken(key: str, dialect: Dialect) -> bool:
    """Whether a key is one of ours with a slip in it, or in the wrong one of our groups, or is itself a group."""
    name, known = dialect.canonical(key), fields(dialect.schema)
    if any(covers(name, other) or covers(other, name) for other in known):
        return True
    (group, _, leaf), (near_group, _, near_leaf) = name.rpartition("."), _nearest(name, dialect).rpartition(".")
    in_our_tree = group and any(covers(group, other) for other in known)
    return _likeness(leaf, near_leaf) >= MISSPELT_FROM and (
        _likeness(group, near_group) >= MISSPELT_FROM
        or bool(in_our_tree and (covers(group, near_group) or covers(near_group, group)))
    )


def _unknown(key: str, dialect: Dialect) -> str:
    if below := _keys_below(dialect.canonical(key), dialect):
        return f"{key} is a group of settings; set one of them, such as {below[0]}."
    return f"{key} is not a setting. The nearest one is {_nearest(key, dialect)}."


def _validate(flat: Mapping[str, Any], spelt: Mapping[str, str], dialect: Dialect) -> Config:
    """`spelt` has the keys as the user wrote them."""
    try:
        return dialect.schema.model_validate(_nest(flat))
    except ValidationError as error:
        problems = defaultdict(list)
        for problem in error.errors():
            location = ".".join(map(str, problem["loc"]))
            key = next((key for key in flat if covers(key, location)), location)
            text = problem["msg"].replace("Input ", "it ").removeprefix("Value error, ")
            problems[f"{spelt.get(key, key)}={flat.get(key, problem['input'])}"].append(text)
        lines = (f"{setting}: {'; and '.join(dict.fromkeys(texts))}." for setting, texts in problems.items())
        raise InputError("\n".join(lines)) from None
