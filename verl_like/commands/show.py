"""Show one group of a dump: its prompt, and its responses from the best to the worst."""

import argparse
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

from verl_like.commands.cli import run_command
from verl_like.errors import InputError
from verl_like.results.dump_reader import printable, read_dump

FACTS = ("score", "advantage", "finish_reason", "reward_failure")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer.show", description=__doc__)
    parser.add_argument("dump", type=Path, help="a <step>.jsonl of trainer.rollout_data_dir or validation_data_dir")
    parser.add_argument("--group", type=int, help="default: the first whose scores differ")
    options = parser.parse_args(arguments)
    groups: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for row in read_dump(options.dump.expanduser()):
        groups[row["group"]].append(row)
    differing = (number for number, rows in groups.items() if len({row.get("score") for row in rows}) > 1)
    number = next(differing, min(groups)) if options.group is None else options.group
    if number not in groups:
        raise InputError(f"--group: {options.dump} has {len(groups)} groups, from {min(groups)} to {max(groups)}.")

    first = groups[number][0]
    origin = f" ({first['source_file']}, row {first.get('source_row')})" if "source_file" in first else ""
    _section(f"Group {number}{origin}", first.get("input", ""))
    _section("Ground truth", first.get("gts"))
    for row in sorted(groups[number], key=lambda row: (row.get("score") is None, -(row.get("score") or 0))):
        facts = ((name, row[name]) for name in FACTS if row.get(name) is not None)
        _section(
            ", ".join(
                f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in facts
            ),
            row["output"],
        )
    return 0


def _section(title: str, text: object) -> None:
    """Indented, so that no text can pass for a title."""
    print(printable(title), textwrap.indent(printable(text), "    ", lambda line: True), "", sep="\n")


if __name__ == "__main__":
    run_command(main)
