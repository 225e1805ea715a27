"""How a command reads keys that are no fields of its schema: as other spellings, as without effect, or as refused.

`A.` stands for `actor_rollout_ref.`. A key also covers everything below it, and `{a,b}` lists alternatives.
In the last part of a rule's key, `*` stands for any characters.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from verl_like.config.schema import Config

OFF: tuple[Any, ...] = (None, False, 0, [], "")


@dataclass(frozen=True)
class Rule:
    """`keys` have no effect at the `harmless` values (None: at any value) and are refused at all others."""

    keys: str
    reason: str
    harmless: tuple[Any, ...] | None = None


class Dialect:
    def __init__(self, schema: type[Config], spellings: Mapping[str, str], rules: Sequence[Rule]) -> None:
        self.schema = schema
        self.spellings = {old: expand(ours)[0] for pattern, ours in spellings.items() for old in expand(pattern)}
        self.rules = {key: rule for rule in rules for key in expand(rule.keys)}
        self._patterns = [key.rpartition(".") for key in self.rules if "*" in key]

    def canonical(self, key: str) -> str:
        """The key in the schema's own spelling."""
        old_prefix = _longest_prefix(self.spellings, key)
        if old_prefix is None:
            return key
        return self.canonical(self.spellings[old_prefix] + key.removeprefix(old_prefix))

    def rule_for(self, key: str) -> Rule | None:
        """That of the longest prefix."""
        while key and key not in self.rules:
            group, _, name = key.rpartition(".")
            for pattern_group, _, pattern in self._patterns:
                if group == pattern_group and fnmatchcase(name, pattern):
                    return self.rules[f"{group}.{pattern}"]
            key = group
        return self.rules.get(key)


def expand(pattern: str) -> list[str]:
    """The full keys that a pattern stands for."""
    braces = re.search(r"\{([^{}]*)\}", pattern)
    if not braces:
        return [re.sub(r"^A\.", "actor_rollout_ref.", pattern)]
    head = pattern[: braces.start()]
    tail = pattern[braces.end() :]
    keys = []
    for choice in braces[1].split(","):
        keys += expand(head + choice + tail)
    return keys


def covers(prefix: str, key: str) -> bool:
    return key == prefix or key.startswith(prefix + ".")


def _longest_prefix(table: Mapping[str, Any], key: str) -> str | None:
    while key and key not in table:
        key = key.rpartition(".")[0]
    return key or None
