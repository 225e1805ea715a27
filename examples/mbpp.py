"""Prepare MBPP (Austin et al., 2021) for reinforcement learning. The prompt shows the first of a problem's tests.

    python examples/mbpp.py FOLDER [--train FILE --test FILE]

Without files, the set comes from the Hugging Face hub, which needs the `hub-data` extra.
"""

import argparse
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verl_like.data.files import Record, read_records
from verl_like.trainer.cli import run_command

HUB_SET = "google-research-datasets/mbpp:full"


def row(record: Record) -> dict[str, Any]:
    tests = record.columns.get("test_list")
    if not tests or not isinstance(tests, list):
        raise record.error("the column 'test_list' must be a list of assertions.")
    setup = record.columns.get("test_setup_code") or ""
    question = f"{record.columns['text']}\nIt must pass this test:\n{tests[0]}\nAnswer with one ```python block."
    return {
        "data_source": "mbpp",
        "prompt": [{"role": "user", "content": question}],
        "reward_model": {"ground_truth": {"assert_case": [f"{setup}\n{test}" for test in tests]}},
    }


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for split in ("train", "test"):
        parser.add_argument(f"--{split}", default=f"{HUB_SET}:{split}", help="rows with text and test_list")
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        records = read_records(getattr(options, split), f"--{split}", "text", ["test_list"])
        table = pa.Table.from_pylist([row(record) for record in records])
        pq.write_table(table, options.folder / f"{split}.parquet")
        print(f"{options.folder / split}.parquet: {len(table)} rows")


if __name__ == "__main__":
    run_command(main)
