"""Plot the curves of one or more runs."""

import argparse
import contextlib
import difflib
import fnmatch
import json
import re
from pathlib import Path
from typing import Any

from verl_like.commands.cli import run_command
from verl_like.errors import InputError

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
COLUMNS, MOST_PANELS = 3, 30


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer.plot", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="a run's folder, its metrics.jsonl, or its console output")
    parser.add_argument("--metrics", nargs="+", help="names, or patterns with *")
    parser.add_argument("--output", type=Path, default=Path("curves.png"), help="a .png, .svg or .pdf")
    options = parser.parse_args(arguments)
    runs = {str(path): read_curves(path.expanduser()) for path in options.runs}
    known = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    names: list[str] = []
    for pattern in options.metrics or USUAL:
        names += (found := [pattern] if pattern in known else fnmatch.filter(known, pattern))
        if options.metrics and not found:
            raise InputError(
                f"--metrics: no run has {pattern}. The nearest is {difflib.get_close_matches(pattern, known, 1, 0)[0]}."
            )
    names = list(dict.fromkeys(names or known))
    if len(names) > MOST_PANELS:
        raise InputError(f"--metrics matches {len(names)} names, and one figure holds {MOST_PANELS}.")
    _draw(runs, names, options.output.expanduser())
    print(f"Wrote {options.output}.")
    return 0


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
    if found := re.search(r"\bstep:(\d+) - (.*)", line):
        pairs = (entry.rpartition(":") for entry in found[2].split(" - "))
        return int(found[1]), [(name, re.sub(r"^np\.\w+\((.*)\)$", r"\1", value)) for name, _, value in pairs]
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
    rows = -(-len(names) // columns)
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
        for index, name in enumerate(names):
            axes = figure.add_subplot(rows, columns, index + 1, title=name, xlabel="step")
            points = [sorted(curves.get(name, {}).items()) for curves in runs.values()]
            lines = [axes.plot([x for x, _ in each], [y for _, y in each], marker=".")[0] for each in points]
            axes.grid(alpha=0.3)
        if len(runs) > 1:
            figure.legend(lines, list(runs), loc="outside lower center", ncols=columns)
        try:
            figure.savefig(output, dpi=100)
        except (OSError, ValueError) as error:
            raise InputError(f"--output: {output} cannot be written: {error}") from None


if __name__ == "__main__":
    run_command(main)
