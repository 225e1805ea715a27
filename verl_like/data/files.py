"""From the name of a data file or set to its records."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verl_like.data.text_files import Records, csv_records, folded, json_records
from verl_like.errors import InputError

MAX_DEPTH = 32
BATCH_ROWS = 256
_CONVERSATION_COLUMNS = ("tools", "messages")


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
        return InputError(f"{self}: {problem}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this row's place before the errors of code that does not know it."""
        try:
            yield
        except InputError as error:
            raise self.error(str(error)) from None

    def mapping(self, column: str) -> dict[str, Any]:
        value = self.columns.get(column) or {}
        if not isinstance(value, dict):
            raise self.error(f"the column {column!r} must be an object, not {type(value).__name__}.")
        return value


def read_records(
    name: str, key: str, required: str, known: Collection[str] = (), split: str = "train"
) -> Iterator[Record]:
    """`key` is the setting that gave `name`. Columns named like `required` or `known`, in any case, get those names."""
    spelling = {folded(column): column for column in (*known, required)}
    spelt = lru_cache(1024)(lambda column: spelling.get(folded(column)) or column)
    for file, records in _sources(name, key, required, split):
        for place, columns in records:
            if not isinstance(columns, dict):
                raise InputError(f"{file}, {place}: a row must be an object, not {type(columns).__name__}.")
            renamed = {column: spelt(column) for column in columns}
            record = Record(file, place, {old if new in columns else new: columns[old] for old, new in renamed.items()})
            if record.columns.get(required) is None:
                present = ", ".join(column for column, value in columns.items() if value is not None)
                raise record.error(f"the column {required!r} is missing or null. The row has: {present[:300]}.")
            if _deeper_than(columns, MAX_DEPTH):
                raise record.error(f"a row may be nested at most {MAX_DEPTH} levels deep.")
            yield record


def _sources(name: str, key: str, required: str, split: str) -> Iterator[tuple[str, Records]]:
    path = Path(name).expanduser()
    if path.is_file():
        yield str(path), _file_records(path, required)
    elif not path.exists() and not re.fullmatch(r"hf://.+|\w[\w.-]*/[\w-]+(:[\w.-]*){0,2}", name):
        raise InputError(f"{key}: {path} does not exist.")
    else:
        yield name, _dataset_records(name, key, required, split)


def _file_records(path: Path, required: str) -> Records:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        return _parquet_records(path, required)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return json_records(path)
    if suffix in (".csv", ".tsv"):
        structured = (folded(required), "reward_model", "extra_info", "images", *_CONVERSATION_COLUMNS)
        return csv_records(path, required, structured)
    raise InputError(f"{path}: the name must end in .parquet, .jsonl, .json, .csv or .tsv.")


def _parquet_records(path: Path, required: str) -> Records:
    try:
        with pq.ParquetFile(path) as file:
            yield from _columnar_records(file.iter_batches(BATCH_ROWS), required)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as parquet: {str(error).splitlines()[0]}") from None


def _dataset_records(name: str, key: str, required: str, split: str) -> Records:
    """A folder or a hub set, `owner/name[:config[:split]]`."""
    path = Path(name).expanduser()
    what = f"{key}: {name} is " + ("a folder" if path.exists() else "no file")
    try:
        import datasets
    except ImportError:
        raise InputError(f"{what}. To read a `datasets` set, install the `hub-data` extra.") from None
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            found = datasets.load_from_disk(str(path))
        elif path.exists():
            found = datasets.load_dataset(str(path))
        else:
            repository, config, chosen, *_ = *name.removeprefix("hf://").split(":"), "", ""
            found = datasets.load_dataset(repository, config or None, split=chosen or None)
    except Exception as error:
        raise InputError(f"{what}, and `datasets` gave: {str(error).strip().splitlines()[0]}") from None
    if isinstance(found, dict):
        wanted = ["train"] if split == "train" else ["validation", "test", "val"]
        usable = list(found) if len(found) == 1 else [part for part in wanted if part in found]
        if not usable:
            raise InputError(f"{key}: {name} has the splits {list(found)}, and none of {wanted}.")
        found = found[usable[0]]
    yield from _columnar_records(found.with_format("arrow").iter(BATCH_ROWS), required)


def _columnar_records(batches: Iterator[Any], required: str) -> Records:
    conversation = (required.casefold(), *_CONVERSATION_COLUMNS)
    rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
    for number, row in enumerate(rows, 1):
        yield f"row {number}", {k: without_nulls(v) if k.casefold() in conversation else v for k, v in row.items()}


def without_nulls(value: Any) -> Any:
    """Columnar storage gives each object the keys of all the others, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _deeper_than(value: dict[str, Any] | list[Any], levels: int) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(item, levels - 1) for item in items if isinstance(item, dict | list))
