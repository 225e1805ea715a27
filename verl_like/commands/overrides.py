"""One argument of the form KEY=VALUE, in Hydra's grammar."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from verl_like.errors import InputError

MOST_RUNS = 1000  # of a sweep
LOW_HIGH = r"[\d.]*_[\d.]+"  # a pair of thresholds, which Python would read as one number


@dataclass(frozen=True)
class Override:
    prefix: str  # "", "+", "++" or "~"
    key: str
    text: str | None  # None only after a "~"

    @classmethod
    def parse(cls, argument: str) -> "Override":
        match = re.fullmatch(r"(~|\+*)([^=+~\-][^=]*)(?:=(.*))?", argument, re.DOTALL)
        if match is None or (match[3] is None and match[1] != "~"):
            raise InputError(f"{argument} is not of the form KEY=VALUE.")
        return cls(match[1], match[2], match[3])

    def __str__(self) -> str:
        return self.prefix + self.key + ("" if self.text is None else f"={self.text}")

    def value(self) -> Any:
        """What Hydra's grammar cannot read, such as a path with a `~` or a template, is taken as YAML, JSON or text."""
        text = self.text or ""
        if self._has_pairs_of_thresholds():
            return text
        parsed = self._parsed()
        if parsed is not None and not parsed.is_sweep_override():
            return parsed.value()
        if not text.startswith(("[", '{"')):
            return text
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            raise InputError(
                f"{self.key}: the value cannot be read. Check its brackets and quotes, or add -m if it is a sweep."
            ) from None

    def swept_texts(self, group_options: Sequence[str]) -> list[str] | None:
        """Each value that a sweep gives the key. None if it is no sweep. `glob` chooses among `group_options`."""
        text = self.text or ""
        if self._has_pairs_of_thresholds():
            return text.split(",") if "," in text else None
        parsed = self._parsed()
        if parsed is None:
            if "," in text and not text.startswith(("[", "{")):
                raise InputError(
                    f"{self.key}: Hydra's grammar cannot read its values. In a sweep, put each value in quotes."
                )
            return None
        if not parsed.is_sweep_override():
            return None
        if parsed.is_interval_sweep():
            raise InputError(f"{self}: an interval needs a sweeper plug-in. List the values, or use range().")
        if isinstance(parsed.value(), Glob):
            texts = parsed.value().filter(list(group_options))
        else:
            texts = list(itertools.islice(parsed.sweep_string_iterator(), MOST_RUNS + 1))
        if not texts:
            raise InputError(f"{self} gives no value to sweep over.")
        return texts

    def _has_pairs_of_thresholds(self) -> bool:
        return self.key.endswith("threshold") and any(
            re.fullmatch(LOW_HIGH, part) for part in str(self.text).split(",")
        )

    def _parsed(self) -> Any:
        try:
            return OverridesParser.create().parse_override(f"key={self.text or ''}")
        except HydraException:
            return None
