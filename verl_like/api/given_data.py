"""Rows in the caller's memory, written to a file. From there on they are read and checked like any other file's."""

import base64
import datetime
import decimal
import hashlib
import io
import json
import os
import sys
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from verl_like.errors import InputError

KINDS = "a file's name, a datasets.Dataset, a DataFrame or a list of dicts"


def file_names(data: Any) -> list[str] | None:
    """None if `data` holds the rows themselves."""
    names = data if isinstance(data, list | tuple) else [data]
    if names and all(isinstance(name, str | os.PathLike) for name in names):
        return [os.fspath(name) for name in names]
    return None


def write_rows(data: Any, argument: str, folder: Path) -> Path:
    """The file is named after its content, so a resumed run finds the same name, and no run overwrites another's."""
    if isinstance(data, Mapping):
        raise InputError(f"{argument} must be {KINDS}. It is a dict; choose one of its parts: {list(data)[:10]}.")
    is_arrow = _is_instance(data, "datasets", "Dataset") and data.format["type"] != "custom"
    rows = None if is_arrow else _rows_of(data, argument)
    unfinished = folder / f".{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        count = _write_parquet(data, unfinished) if rows is None else _write_lines(rows, argument, unfinished)
        if count == 0:
            raise InputError(f"{argument} has no rows.")
        with unfinished.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
        return unfinished.rename(folder / f"{argument}-{digest}.{'parquet' if is_arrow else 'jsonl'}")
    except OSError as error:
        raise InputError(f"{argument} cannot be written to {folder}: {error}.") from None
    finally:
        if folder.is_dir():
            unfinished.unlink(missing_ok=True)


def _rows_of(data: Any, argument: str) -> Iterable[Any]:
    if _is_instance(data, "pandas", "DataFrame"):
        return data.astype(object).where(data.notna(), None).to_dict("records")
    if hasattr(data, "to_arrow"):  # such as a DataFrame of Polars
        data = data.to_arrow()
    if _is_instance(data, "pyarrow", "Table"):
        return data.to_pylist()
    if isinstance(data, Iterable):
        return data
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):  # such as a dataset of torch
        return (data[index] for index in range(len(data)))
    raise InputError(f"{argument} must be {KINDS}, not {type(data).__name__}.")


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Whoever has such a value has imported its library."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _write_parquet(dataset: Any, path: Path) -> int:
    import pyarrow.parquet as pq

    tables = dataset.with_format("arrow")
    with pq.ParquetWriter(path, tables[:0].schema) as writer:
        for table in tables.iter(1000):
            writer.write_table(table)
    return len(dataset)


def _write_lines(rows: Iterable[Any], argument: str, path: Path) -> int:
    count = 0
    with path.open("w") as file:
        for count, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise InputError(f"{argument}, row {count}: a row must be a dict, not {type(row).__name__}.")
            try:
                print(json.dumps(dict(row), default=_as_json), file=file)
            except (TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{argument}, row {count}: {error}.") from None
    return count


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # of numpy and torch
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike | datetime.date | datetime.time | decimal.Decimal | uuid.UUID):
        return str(value)
    if _is_instance(value, "PIL.Image", "Image"):
        encoded = io.BytesIO()
        (value.convert("RGB") if value.mode == "CMYK" else value).save(encoded, "PNG")
        value = encoded.getvalue()
    if isinstance(value, bytes):
        return "data:;base64," + base64.b64encode(value).decode()
    raise TypeError(f"a {type(value).__name__} cannot be stored; rows hold text, numbers, lists, dicts and images")
