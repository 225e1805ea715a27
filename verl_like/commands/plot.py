"""Plot the curves of one or more runs."""

import argparse
import contextlib
import difflib
import fnmatch
import json
import math
import re
from pathlib import Path
from typing import Any

from verl_like.commands.cli import run_command
from verl_like.errors import InputError, printable

Curves = dict[str, dict[int, float]]
USUAL = (
    "critic/score/mean",
    "val-core/*/mean@*",
    "train/loss",
    "val/loss",
    "response_length/mean",
    "actor/entropy",
    "*/grad_norm",
    "timing_s/step",
)
COLUMNS = 3
MOST_PANELS = 30


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer.plot", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="a run's folder, its metrics.jsonl, or its console output")
    parser.add_argument("--metrics", nargs="+", help="names, or patterns with *")
    parser.add_argument("--output", type=Path, default=Path("curves.png"), help="a .png, .svg or .pdf")
    options = parser.parse_args(arguments)
    runs = {str(path): read_curves(path.expanduser()) for path in options.runs}
    names = _chosen_names(runs, options.metrics)
    if len(names) > MOST_PANELS:
        raise InputError(f"--metrics matches {len(names)} names, and one figure holds {MOST_PANELS}.")
    _draw(runs, names, options.output.expanduser())
    print(f"Wrote {options.output}.")
    return 0


def _chosen_names(runs: dict[str, Curves], patterns: list[str] | None) -> list[str]:
    """Without patterns, the usual metrics; and all of them if the runs have none of those."""
    logged = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    chosen = []
    for pattern in patterns or USUAL:
        matches = [pattern] if pattern in logged else fnmatch.filter(logged, pattern)
        if patterns and not matches:
            nearest = difflib.get_close_matches(pattern, logged, n=1, cutoff=0)[0]
            raise InputError(f"--metrics: no run has {pattern}. The nearest is {printable(nearest)}.")
        chosen += matches
    return list(dict.fromkeys(chosen)) or logged


def read_curves(path: Path) -> Curves:
    """Where a resumed run has done a step again, the later value counts."""
    file = path / "metrics.jsonl" if path.is_dir() else path
    curves: Curves = {}
    try:
        lines = file.read_text("utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise InputError(
            f"{file} cannot be read: {error.strerror}. A run writes it with trainer.logger=[console,file]."
        ) from None
    for line in lines:
        step, entries = _entries(line)
        for name, value in entries:
            with contextlib.suppress(TypeError, ValueError):
                curves.setdefault(name, {})[step] = float(value)
    if not curves:
        raise InputError(f"{file} holds no metrics.")
    return curves


def _entries(line: str) -> tuple[int, list[tuple[str, Any]]]:
    """The step and the metrics in a line of the console, ours or verl's, or of metrics.jsonl."""
    console_line = re.search(r"\bstep:(\d+) - (.*)", line)
    if console_line:
        entries = []
        for entry in console_line[2].split(" - "):
            name, _, value = entry.rpartition(":")
            entries.append((name, re.sub(r"^np\.\w+\((.*)\)$", r"\1", value)))  # verl prints np.float64(0.5)
        return int(console_line[1]), entries
    try:
        row = json.loads(line)
        return int(row["step"]), list(row["data"].items())
    except (ValueError, KeyError, TypeError, AttributeError):  # other output, or a line that a kill cut short
        return 0, []


def _draw(runs: dict[str, Curves], names: list[str], output: Path) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("Plotting needs matplotlib. Install the `plot` extra.") from None
    columns = min(COLUMNS, len(names))
    rows = math.ceil(len(names) / columns)
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
        for index, name in enumerate(names):
            axes = figure.add_subplot(rows, columns, index + 1, title=name, xlabel="step")
            lines = []
            for curves in runs.values():
                curve = curves.get(name, {})
                steps = sorted(curve)
                lines += axes.plot(steps, [curve[step] for step in steps], marker=".")
            axes.grid(alpha=0.3)
        if len(runs) > 1:
            figure.legend(lines, list(runs), loc="outside lower center", ncols=columns)
        try:
            figure.savefig(output, dpi=100)
        except (OSError, ValueError) as error:
            raise InputError(f"--output: {output} cannot be written: {error}") from None


if __name__ == "__main__":
    run_command(main)
