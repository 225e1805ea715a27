"""Show what a model answered to the same prompts in a run's first validation and in its last.

usage: python examples/before_and_after.py VALIDATION_DATA_DIR
"""

import json
import sys
from pathlib import Path
from typing import Any

SHOWN = 4


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def main(folder: Path) -> None:
    dumps = sorted(folder.glob("*.jsonl"), key=lambda path: int(path.stem))
    pairs = list(zip(read_rows(dumps[0]), read_rows(dumps[-1]), strict=True))
    print(f"\nAnswers to held-out prompts, at step {dumps[0].stem} and at step {dumps[-1].stem}:")
    for before, after in pairs[:: max(1, len(pairs) // SHOWN)][:SHOWN]:  # evenly spaced, and not the best ones
        print(f"  {before['input']!r}")
        print(f"    before, score {before['score']}: {before['output']!r}")
        print(f"    after,  score {after['score']}: {after['output']!r}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
