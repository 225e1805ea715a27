"""Reading dumps, ours and verl's. Imports no torch."""

import re
from pathlib import Path
from typing import Any

from verl_like.data.text_files import json_records
from verl_like.errors import InputError


def read_dump(path: Path) -> list[dict[str, Any]]:
    """Each row also gets its `place`. In verl's dumps, the rows with one `input` form a group."""
    rows = []
    groups: dict[str, int] = {}
    for place, row in json_records(path):
        if not isinstance(row, dict) or not isinstance(row.get("output"), str):
            raise InputError(f"{path}, {place}: a row of a dump has the response's text as its `output`.")
        rows.append({"group": groups.setdefault(str(row.get("input")), len(groups))} | row | {"place": place})
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows


def printable(text: object) -> str:
    """With the characters that a terminal would obey written out."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], str(text)
    )
