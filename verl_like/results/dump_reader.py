"""Reading dumps, ours and verl's. Imports no torch."""

from pathlib import Path
from typing import Any

from verl_like.data.text_files import json_records
from verl_like.errors import InputError


def read_dump(path: Path) -> list[dict[str, Any]]:
    """Each row also gets its `place`. In verl's dumps, the rows with one `input` form a group."""
    rows = []
    group_of_input: dict[str, int] = {}
    for place, row in json_records(path):
        if not isinstance(row, dict) or not isinstance(row.get("output"), str):
            raise InputError(f"{path}, {place}: a row of a dump has the response's text as its `output`.")
        group = group_of_input.setdefault(str(row.get("input")), len(group_of_input))
        rows.append({"group": group, **row, "place": place})
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows
