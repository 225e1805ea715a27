"""From the name of a data file or set to its records. What is the same for every type of file is done here."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from verl_like.data.columnar import dataset_records, parquet_records, without_nulls
from verl_like.data.embedded import chat_in, structure_in, why_undecodable
from verl_like.data.tables import csv_records, folded
from verl_like.data.text_files import Records, json_records
from verl_like.errors import InputError, printable

__all__ = ["Record", "is_null", "read_records", "without_nulls"]

MAX_DEPTH = 32
CHAT_COLUMNS = ("messages", "conversations", "completion", "tools", "functions")
# Where these hold a list or an object as text, it is decoded.
STRUCTURED_COLUMNS = ("reward_model", "extra_info", "images", "messages", "tools")
_HUB_NAME = re.compile(r"hf://.+|\w[\w.-]*/[\w-]+(:[\w.-]*){0,2}")


@dataclass(frozen=True)
class Record:
    file: str
    place: str  # "row 3" or "line 3", counted from 1
    columns: dict[str, Any]

    @property
    def number(self) -> int:
        return int(self.place.split()[-1])

    def __str__(self) -> str:
        return f"{self.file}, {self.place}"

    def error(self, problem: str) -> InputError:
        return InputError(printable(f"{self}: {problem}"))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this row's place before the errors of code that does not know it."""
        try:
            yield
        except InputError as error:
            raise self.error(str(error)) from None

    def mapping(self, column: str) -> dict[str, Any]:
        value = structure_in(self.columns.get(column))
        if is_null(value) or not value:
            return {}
        if isinstance(value, str) and value.lstrip().startswith("{"):
            raise self.error(f"the column {column!r} cannot be decoded: {why_undecodable(value)}")
        if not isinstance(value, dict):
            raise self.error(f"the column {column!r} must be an object, not {type(value).__name__}.")
        return value

    def require(self, *columns: str) -> None:
        """At least one of them must have a value."""
        if all(self.columns.get(column) is None for column in columns):
            names = " or ".join(map(repr, columns))
            present = ", ".join(str(column) for column, value in self.columns.items() if value is not None)
            raise self.error(f"the column {names} is missing or null. The row has: {present[:300]}.")


def is_null(value: Any) -> bool:
    """pandas writes NaN where a value is missing."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def read_records(
    name: str, key: str, required: str | Sequence[str], known: Collection[str] = (), split: str = "train"
) -> Iterator[Record]:
    """`key` is the setting that gave `name`. Each row must have a value in one of the `required` columns.

    A column whose name is one of `required` or `known`, apart from case and spaces, gets that name.
    """
    required = [required] if isinstance(required, str) else required
    spellings = {folded(column): column for column in (*known, *required)}

    @lru_cache(1024)
    def spelt(column: str) -> str:
        return spellings.get(folded(column)) or column

    path = Path(name).expanduser()
    file = str(path) if path.is_file() else name
    for place, row in _raw_records(name, key, required, split):
        if not isinstance(row, dict):
            raise InputError(f"{file}, {place}: a row must be an object, not {type(row).__name__}.")
        record = Record(file, place, {})
        for column, value in row.items():
            new_name = column if spelt(column) in row else spelt(column)
            record.columns[new_name] = value
        _decode_columns(record, required, spellings.values())
        record.require(*required)
        if _deeper_than(record.columns, MAX_DEPTH):
            raise record.error(f"a row may be nested at most {MAX_DEPTH} levels deep.")
        yield record


def _decode_columns(record: Record, required: Sequence[str], known: Collection[str]) -> None:
    columns = record.columns
    for name, value in columns.items():
        if isinstance(value, float) and is_null(value) and name in known:
            columns[name] = None
        elif isinstance(value, str) and name in required:
            try:
                columns[name] = chat_in(value)
            except InputError as error:
                raise record.error(f"the column {name!r} {error}") from None
        elif name in STRUCTURED_COLUMNS:
            columns[name] = structure_in(value)


def _raw_records(name: str, key: str, required: Sequence[str], split: str) -> Records:
    path = Path(name).expanduser()
    chat_columns = {column.casefold() for column in (*required, *CHAT_COLUMNS)}
    if not path.is_file():
        if not path.exists() and not _HUB_NAME.fullmatch(name):
            raise InputError(f"{key}: {path} does not exist.")
        return dataset_records(name, key, chat_columns, split)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        return parquet_records(path, chat_columns)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return json_records(path)
    if suffix in (".csv", ".tsv"):
        return csv_records(path, required)
    raise InputError(f"{path}: the name must end in .parquet, .jsonl, .json, .csv or .tsv.")


def _deeper_than(value: dict[str, Any] | list[Any], levels: int) -> bool:
    if levels == 0:
        return True
    items = value.values() if isinstance(value, dict) else value
    return any(_deeper_than(item, levels - 1) for item in items if isinstance(item, dict | list))
