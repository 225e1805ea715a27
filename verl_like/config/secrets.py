"""Which values among the settings are secrets, and how settings and messages read without them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

HIDDEN = "<hidden>"
SHORTEST_SEARCHED = 6  # characters; a shorter secret would be found in any text

_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|authorization|cookie|(^|_)auth|^token"
    r"|(api|access|secret|private)_?key|(api|access|auth|bearer|hf|hub|session)_?token)s?$"
)
# `answer_key` and `eos_token` are no secrets, so under such a name the value decides.
_DOUBTFUL_NAME = re.compile(r"(keys?|token)$")
_OPAQUE_VALUE = re.compile(r"(?![a-z_.]+\d{0,2}$)[\w.~+/=:-]{8,}")
_QUOTED = re.compile(r""":\s*["']([^"']+)["']""")
_SECRET_IN_TEXT = (
    re.compile(r"://([^/@\s]+)@"),  # a URL's user and password
    re.compile(r"[?&][\w-]*(?:key|token|secret|password|sig|signature)=([^&\s]+)", re.IGNORECASE),
    re.compile(r"\bBearer ([\w.~+/=-]{8,})"),
    re.compile(r"\b((?:sk-|hf_)[\w-]*[A-Za-z0-9]{20}[\w-]*)"),
)


def variables_named_in(values: Iterable[Any]) -> set[str]:
    """The environment variables that `${oc.env:NAME}` reads in settings that are not yet resolved."""
    return {name for value in values for name in re.findall(r"oc\.env:\s*['\"\\]*(\w+)", str(value))}


@dataclass(frozen=True, repr=False)
class Secrets:
    stand_ins: dict[str, str]  # for each secret, what is written in its place

    @classmethod
    def of(cls, settings: Mapping[str, Any], variables: Iterable[str] = (), public_text: str = "") -> Self:
        """`settings` may be nested or have dotted keys. `variables` are those that `${oc.env:...}` has read.

        Such a variable counts as a secret, unless its value is an existing path or occurs in `public_text`.
        """
        stand_ins = {}
        for key, value in _leaves(settings):
            for secret in _secrets_in(key, value):
                stand_ins[secret] = HIDDEN
        read = {*variables, *variables_named_in(settings.values())}
        for name, value in os.environ.items():
            is_read = name in read and value not in public_text
            is_named_secret = _is_secret(name, value) and len(value) >= SHORTEST_SEARCHED
            if (is_read or is_named_secret) and not os.path.exists(value):
                stand_ins[value] = f"${{oc.env:{name}}}"
                for part in _QUOTED.findall(value):  # `oc.decode` takes a variable that holds JSON apart
                    if part not in public_text:
                        stand_ins.setdefault(part, HIDDEN)
        return cls(stand_ins)

    def hidden_in(self, text: str) -> str:
        searched = [secret for secret in self.stand_ins if len(secret) >= SHORTEST_SEARCHED and secret in text]
        if not searched:
            return text
        longest_first = sorted(searched, key=len, reverse=True)
        return re.sub("|".join(map(re.escape, longest_first)), lambda match: self.stand_ins[match[0]], text)

    def hidden_in_setting(self, key: str, value: Any) -> Any:
        """A value of JSON's types, at any depth. What came from the environment reads `${oc.env:NAME}` again."""
        if isinstance(value, dict):
            return {name: self.hidden_in_setting(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.hidden_in_setting(key, item) for item in value]
        if ".env_vars." in key or _is_secret(key, value):
            return self.stand_ins.get(str(value), HIDDEN)
        if not isinstance(value, str):
            return value
        if self.stand_ins.get(value, HIDDEN) != HIDDEN:  # a whole variable, however short
            return self.stand_ins[value]
        return self.hidden_in(value)


def stands_in_for_a_secret(value: Any) -> bool:
    return HIDDEN in str(value) or "${oc.env:" in str(value)


def _is_secret(key: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or value == "":
        return False
    name = key.rpartition(".")[2].lower().replace("-", "_")
    if _SECRET_NAME.search(name):
        return True
    is_doubtful = _DOUBTFUL_NAME.search(name) or ".env_vars." in key
    is_of_the_data = key.lstrip("+.").startswith(("data.", "distillation."))  # a column's name, or a value in one
    return bool(is_doubtful and not is_of_the_data and _OPAQUE_VALUE.fullmatch(str(value)))


def _secrets_in(key: str, value: Any) -> Iterator[str]:
    text = str(value)
    if "${" in text or key.endswith("chat_template"):
        return
    if _is_secret(key, value) and not os.path.exists(text):
        yield text
    for pattern in _SECRET_IN_TEXT:
        yield from pattern.findall(text)


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, key)
    else:
        yield key, value
