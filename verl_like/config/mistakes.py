"""Telling a user's own key from a slip, and finding the key that was meant."""

import difflib

from verl_like.config.keys import Dialect, covers
from verl_like.config.tree import fields

MISSPELT_FROM = 0.85  # likeness of an own key's last part, or of its group, to one of ours


def keys_below(group: str, dialect: Dialect) -> list[str]:
    return [key for key in fields(dialect.schema) if key.startswith(group + ".")]


def is_mistaken(key: str, dialect: Dialect) -> bool:
    """Whether a key is one of ours with a slip in it, or in the wrong one of our groups, or is itself a group."""
    name = dialect.canonical(key)
    our_keys = fields(dialect.schema)
    if any(_on_one_path(name, ours) for ours in our_keys):
        return True
    group, _, leaf = name.rpartition(".")
    near_group, _, near_leaf = _nearest(name, dialect).rpartition(".")
    if _likeness(leaf, near_leaf) < MISSPELT_FROM:
        return False
    if _likeness(group, near_group) >= MISSPELT_FROM:
        return True
    is_our_group = bool(keys_below(group, dialect))
    return is_our_group and _on_one_path(group, near_group)


def why_unknown(key: str, dialect: Dialect) -> str:
    members = keys_below(dialect.canonical(key), dialect)
    if members:
        return f"{key} is a group of settings; set one of them, such as {members[0]}."
    return f"{key} is not a setting. The nearest one is {_nearest(key, dialect)}."


def _on_one_path(first: str, second: str) -> bool:
    return covers(first, second) or covers(second, first)


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()


def _nearest(key: str, dialect: Dialect) -> str:
    def closeness(other: str) -> float:
        return _likeness(key, other) + _likeness(key.rpartition(".")[2], other.rpartition(".")[2])

    working = [name for name in fields(dialect.schema) if not dialect.rule_for(name)]
    return max([*working, *dialect.spellings, *dialect.rules], key=closeness)
