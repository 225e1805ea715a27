"""How a command reads keys that are no fields of its schema: as other spellings, as without effect, or as refused.

`A.` stands for `actor_rollout_ref.`. A key also covers everything below it, and `{a,b}` lists alternatives.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
        self.spellings = {key: expand(new)[0] for old, new in spellings.items() for key in expand(old)}
        self.rules = {key: rule for rule in rules for key in expand(rule.keys)}

    def canonical(self, key: str) -> str:
        old = _longest_prefix(self.spellings, key)
        return key if old is None else self.canonical(self.spellings[old] + key[len(old) :])

    def rule_for(self, key: str) -> Rule | None:
        prefix = _longest_prefix(self.rules, key)
        return None if prefix is None else self.rules[prefix]


def expand(pattern: str) -> list[str]:
    """The full keys that a pattern stands for."""
    found = re.search(r"\{([^{}]*)\}", pattern)
    if not found:
        return [re.sub(r"^A\.", "actor_rollout_ref.", pattern)]
    head, tail = pattern[: found.start()], pattern[found.end() :]
    return [key for choice in found[1].split(",") for key in expand(head + choice + tail)]


def covers(prefix: str, key: str) -> bool:
    return key == prefix or key.startswith(prefix + ".")


def _longest_prefix(known: Mapping[str, Any], key: str) -> str | None:
    while key and key not in known:
        key = key.rpartition(".")[0]
    return key or None
