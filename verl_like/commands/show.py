"""Show one group of a dump: its prompt, and its responses from the best to the worst."""

import argparse
import math
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

from verl_like.commands.cli import run_command
from verl_like.errors import InputError, printable
from verl_like.results.dump_reader import read_dump
from verl_like.tracking.text import one_line

Row = dict[str, Any]
FACTS = ("score", "advantage", "finish_reason", "reward_failure")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer.show", description=__doc__)
    parser.add_argument("dump", type=Path, help="a <step>.jsonl of trainer.rollout_data_dir or validation_data_dir")
    parser.add_argument("--group", type=int, help="default: the first whose scores differ")
    parser.add_argument("--special-tokens", action="store_true", help="show the text as the model saw and wrote it")
    options = parser.parse_args(arguments)
    groups: dict[int, list[Row]] = defaultdict(list)
    for row in read_dump(options.dump.expanduser()):
        groups[row["group"]].append(row)
    number = _first_with_differing_scores(groups) if options.group is None else options.group
    if number not in groups:
        raise InputError(f"--group: {options.dump} has {len(groups)} groups, from {min(groups)} to {max(groups)}.")

    first = groups[number][0]
    if options.special_tokens and "raw_output" not in first:
        raise InputError(f"--special-tokens: {options.dump} was written without them (it has no `raw_output`).")
    prefix = "raw_" if options.special_tokens else ""
    origin = f" ({first['source_file']}, row {first.get('source_row')})" if "source_file" in first else ""
    _section(f"Group {number}{origin}", first.get(f"{prefix}input", ""))
    _section("Ground truth", first.get("gts"))
    for row in sorted(groups[number], key=_score, reverse=True):
        _section(_facts(row), row.get(f"{prefix}output"))
    return 0


def _first_with_differing_scores(groups: dict[int, list[Row]]) -> int:
    for number, rows in groups.items():
        if len({row.get("score") for row in rows}) > 1:
            return number
    return min(groups)


def _score(row: Row) -> float:
    return -math.inf if row.get("score") is None else row["score"]


def _facts(row: Row) -> str:
    facts = []
    for name in FACTS:
        value = row.get(name)
        if isinstance(value, float):
            facts.append(f"{name} {value:.4g}")
        elif value is not None:
            facts.append(f"{name} {value}")
    return ", ".join(facts)


def _section(title: str, text: object) -> None:
    """Indented, so that no text can pass for a title."""
    print(one_line(title))
    print(textwrap.indent(printable(text), "    ", lambda line: True))
    print()


if __name__ == "__main__":
    run_command(main)
