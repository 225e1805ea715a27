"""Users' own dataset classes (`data.custom_cls`), and the base class that they usually extend."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from verl_like.config.data import DataConfig
from verl_like.data.embedded import chat_in
from verl_like.data.files import Record, read_records, without_nulls
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.user_code import load_object

KEY = "data.custom_cls.path"
SETTINGS_AS_ATTRIBUTES = (
    "prompt_key",
    "image_key",
    "video_key",
    "max_prompt_length",
    "truncation",
    "filter_overlong_prompts",
    "apply_chat_template_kwargs",
    "shuffle",
    "seed",
)


class RLHFDataset:
    """Gives the rows of `dataframe`. The trainer applies the template and the length limit afterwards."""

    def __init__(
        self, data_files: str | Sequence[str], tokenizer: Any, config: Any, processor: Any = None, max_samples: int = -1
    ) -> None:
        self.data_files = [data_files] if isinstance(data_files, str) else list(data_files)
        self.original_data_files = list(self.data_files)
        self.tokenizer = tokenizer
        self.processor = processor
        self.config = config
        self.max_samples = max_samples
        for name in SETTINGS_AS_ATTRIBUTES:
            setattr(self, name, config.get(name))
        self.return_raw_chat = True
        self.num_workers = None
        # Classes that were written for verl override these, and expect the constructor to call them.
        self._download()
        self._read_files_and_tokenize()

    def _download(self, use_origin_parquet: bool = False) -> None:
        """Files are read where they are."""

    def _read_files_and_tokenize(self) -> None:
        """Sets `dataframe`: a `datasets` set where that is installed and the files' columns agree, or else a list."""
        key = self.config.prompt_key
        rows = [record.columns for name in self.data_files for record in read_records(name, KEY, key)]
        self.dataframe: Any = rows
        if importlib.util.find_spec("datasets") and all(row.keys() == rows[0].keys() for row in rows):
            import datasets

            with contextlib.suppress(ValueError, TypeError):
                self.dataframe = datasets.Dataset.from_list(rows)

    def maybe_filter_out_long_prompts(self, dataframe: Any = None) -> Any:
        return dataframe

    def _build_messages(self, example: dict[str, Any], *unused: Any, **unused_keywords: Any) -> Any:
        return example[self.config.prompt_key]

    def __len__(self) -> int:
        return len(self.dataframe)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = dict(self.dataframe[index])
        extra_info = row.get("extra_info") or {}
        row["extra_info"] = extra_info
        lifted = {name: extra_info.get(name) or {} for name in ("tools_kwargs", "interaction_kwargs")}
        return lifted | row | {"raw_prompt": self._build_messages(dict(row)), "index": extra_info.get("index", 0)}


def records_of(
    config: DataConfig, tokenizer: Tokenizer, split: str, required: Sequence[str], known: Sequence[str]
) -> Iterator[Record]:
    """The rows of a split, from its files or through the user's class. Each has one of the `required` columns."""
    key = f"data.{split}_files"
    files = config.train_files if split == "train" else config.val_files
    if not (config.custom_cls.path and config.custom_cls.name):
        for name in files:
            yield from read_records(name, key, required, known, split)
        return
    dataset_class = load_object(config.custom_cls.path, config.custom_cls.name, KEY)
    origin = f"{config.custom_cls.name}({key})"
    place = origin
    try:
        dataset = dataset_class(
            data_files=[os.path.expanduser(name) for name in files],
            tokenizer=tokenizer.backend,
            processor=tokenizer.processor,
            config=config.as_omegaconf(),
        )
        for index in range(len(dataset)):
            place = f"{origin}, row {index + 1}"
            yield _record(origin, index, dataset[index], required, tokenizer)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{place}: {type(error).__name__}: {error}") from None


def _record(origin: str, index: int, item: Mapping[str, Any], required: Sequence[str], tokenizer: Tokenizer) -> Record:
    columns = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in item.items()}
    record = Record(origin, f"row {index + 1}", columns)
    column = next((name for name in required if name in columns), required[0])
    prompt = columns.pop("raw_prompt", None) or columns.get(column)
    ids = _take_ids(columns)
    if ids and not tokenizer.processor:  # the class has applied the template itself
        columns["raw_prompt_ids"] = ids
        prompt = prompt or tokenizer.decode(ids, special_tokens=True)
    if prompt is None:
        raise record.error(f"the item has no {column!r}, no 'raw_prompt' and no 'input_ids'.")
    try:
        columns[column] = without_nulls(chat_in(prompt))
    except InputError as error:
        raise record.error(f"the column {column!r} {error}") from None
    return record


def _take_ids(columns: dict[str, Any]) -> list[int]:
    """Removes an item's token ids from its columns, and returns them without their padding."""
    unpadded = columns.pop("raw_prompt_ids", None)
    padded = columns.pop("input_ids", None) or []
    mask = columns.pop("attention_mask", None) or [1] * len(padded)
    if unpadded or not padded:
        return unpadded or []
    return [token for token, attended in zip(padded, mask, strict=True) if attended]
