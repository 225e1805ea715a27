"""Prepare GSM8K (Cobbe et al., 2021) for reinforcement learning and for supervised fine-tuning.

    python examples/gsm8k.py FOLDER [--train FILE --test FILE]

Without files, the set comes from the Hugging Face hub, which needs the `hub-data` extra.
"""

import argparse
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verl_like.data.files import Record, read_records
from verl_like.rewards.scorers.gsm8k import extract_solution
from verl_like.trainer.cli import run_command

INSTRUCTION = 'Work it out step by step, and end with "#### " and the number.'


def row(record: Record, split: str) -> dict[str, Any]:
    question = record.columns["question"]
    solution = str(record.columns.get("answer"))
    answer = extract_solution(solution)
    if answer is None:
        raise record.error("the column 'answer' must end with '#### ' and a number.")
    prompt = [{"role": "user", "content": f"{question}\n{INSTRUCTION}"}]
    return {
        "data_source": "openai/gsm8k",
        "prompt": prompt,
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": {
            "split": split,
            "index": record.number,
            "question": question,
            "answer": solution,
            # For the tool and the simulated user of examples/agents.
            "tools_kwargs": {"calc_gsm8k_reward": {"create_kwargs": {"ground_truth": answer}}},
            "interaction_kwargs": {"name": "gsm8k", "ground_truth": answer},
        },
        "messages": [*prompt, {"role": "assistant", "content": solution}],  # for main_sft
    }


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for split in ("train", "test"):
        parser.add_argument(f"--{split}", default=f"openai/gsm8k:main:{split}", help="rows with question and answer")
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        records = read_records(getattr(options, split), f"--{split}", "question", ["answer"])
        table = pa.Table.from_pylist([row(record, split) for record in records])
        pq.write_table(table, options.folder / f"{split}.parquet")
        print(f"{options.folder / split}.parquet: {len(table)} rows")


if __name__ == "__main__":
    run_command(main)
