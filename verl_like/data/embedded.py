"""Lists and objects that are stored as text: as JSON, or as pandas writes them into a CSV file."""

import ast
import json
import re
from typing import Any

from verl_like.errors import InputError

# Quotes have a backslash before them where each message is JSON text of its own.
_OPENS_AN_OBJECT = re.compile(r"""\s*["']?(\[\s*["']?)?\{\s*\\?["']""")
_OPENS_WITH_CONTENT = re.compile(r"""\s*\[\s*\{\s*["']content["']\s*:""")
_NAMES_A_ROLE = re.compile(
    r"""["'](role|from)\\?["']\s*:\s*\\?["']\s*(system|developer|user|human|assistant|gpt|model|tool)\b""", re.I
)
_LACKS_COMMAS = re.compile(r"\}\s+\{|\barray\(\[")


def structure_in(value: Any) -> Any:
    """The list or object that a text spells out. Any other value is returned as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    structure = _parsed(value)
    return structure if isinstance(structure, list | dict) else value


def chat_in(value: Any) -> Any:
    """The chat that a text spells out. Other text stays text, even if it is JSON: a prompt may be about JSON."""
    if not isinstance(value, str) or not _OPENS_AN_OBJECT.match(value):
        return value
    if not _NAMES_A_ROLE.search(value) and not _OPENS_WITH_CONTENT.match(value):
        return value
    structure = _parsed(value)
    if isinstance(structure, str):  # it was encoded twice
        return chat_in(structure)
    if isinstance(structure, list):
        return structure
    if isinstance(structure, dict) and structure.keys() & {"role", "from", "messages", "choices"}:
        return structure
    if structure is None and value.lstrip().startswith("["):
        raise InputError(f"holds a chat as text that cannot be decoded: {why_undecodable(value)}")
    return value


def why_undecodable(text: str) -> str:
    if "{'" in text and _LACKS_COMMAS.search(text):
        return (
            "it is a printed NumPy array, as pandas' to_csv writes it, without the commas between its items. Save the "
            "data as parquet or JSON Lines, or apply json.dumps to the column first."
        )
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        return f"it is not valid JSON ({error})."
    return f"it holds neither a list nor an object, but {text!r:.60}."


def _parsed(text: str) -> Any:
    """None if it is neither JSON nor a Python literal."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
