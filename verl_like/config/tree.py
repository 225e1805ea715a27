"""Settings as a tree and by dotted keys, and the keys that a schema has."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

from pydantic.fields import FieldInfo

from verl_like.config.schema import Config
from verl_like.config.section import Section

AnySection = TypeVar("AnySection", bound=Section)


@cache
def fields(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Every working key, in the schema's order."""
    by_key = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            by_key.update(fields(type(field.default), f"{prefix}{name}."))
        else:
            by_key[prefix + name] = field
    return by_key


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *groups, leaf = key.split(".")
        node = tree
        for group in groups:
            if not isinstance(node.get(group), dict):
                node[group] = {}
            node = node[group]
        node[leaf] = value
    return tree


def replaced(section: AnySection, key: str, value: Any) -> AnySection:
    """A copy in which the dotted `key` has this very `value`, unchecked."""
    name, _, rest = key.partition(".")
    if rest:
        value = replaced(getattr(section, name), rest, value)
    return section.model_copy(update={name: value})
