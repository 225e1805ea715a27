"""Records from parquet files and `datasets` sets."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verl_like.data.text_files import Records
from verl_like.errors import InputError

BATCH_ROWS = 256


def parquet_records(path: Path, chat_columns: Collection[str]) -> Records:
    try:
        with pq.ParquetFile(path) as file:
            yield from _records(file.iter_batches(BATCH_ROWS), chat_columns)
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        raise InputError(f"{path} cannot be read as parquet: {str(error).splitlines()[0]}") from None


def dataset_records(name: str, key: str, chat_columns: Collection[str], split: str) -> Records:
    """A folder or a hub set, `owner/name[:config[:split]]`."""
    dataset = _load_dataset(name, key)
    if isinstance(dataset, dict):
        wanted = ["train"] if split == "train" else ["validation", "test", "val"]
        usable = list(dataset) if len(dataset) == 1 else [part for part in wanted if part in dataset]
        if not usable:
            raise InputError(f"{key}: {name} has the splits {list(dataset)}, and none of {wanted}.")
        dataset = dataset[usable[0]]
    yield from _records(dataset.with_format("arrow").iter(BATCH_ROWS), chat_columns)


def _load_dataset(name: str, key: str) -> Any:
    path = Path(name).expanduser()
    what = f"{key}: {name} is " + ("a folder" if path.exists() else "no file")
    try:
        import datasets
    except ImportError:
        raise InputError(f"{what}. To read a `datasets` set, install the `hub-data` extra.") from None
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(str(path))
        if path.exists():
            return datasets.load_dataset(str(path))
        repository, _, choice = name.removeprefix("hf://").partition(":")
        config, _, split = choice.partition(":")
        return datasets.load_dataset(repository, config or None, split=split or None)
    except Exception as error:
        raise InputError(f"{what}, and `datasets` gave: {str(error).strip().splitlines()[0]}") from None


def _records(batches: Iterator[Any], chat_columns: Collection[str]) -> Records:
    number = 0
    for batch in batches:
        padded = [name for name in batch.schema.names if name.casefold() in chat_columns]
        with_json = [column for column in batch.schema if "arrow.json" in str(column.type)]
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            for name in padded:
                row[name] = without_nulls(row[name])
            for column in with_json:
                row[column.name] = _with_json_decoded(row[column.name], column.type)
            number += 1
            yield f"row {number}", row


def without_nulls(value: Any) -> Any:
    """Columnar storage gives each object the keys of all the others, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _with_json_decoded(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores values of mixed types, such as tools' schemas, in Arrow's JSON type, which is read as text."""
    if isinstance(value, str) and isinstance(kind, pa.BaseExtensionType):
        return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _with_json_decoded(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_decoded(item, kind.value_type) for item in value]
    return value
