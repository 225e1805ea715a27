"""The quick start's task: add two numbers below 20, and say so briefly.

`python examples/addition.py FOLDER` writes the prompts. The trainer loads `compute_score` from this file.
"""

import json
import random
import re
import sys
from pathlib import Path

HELD_OUT_PAIRS = 50


def compute_score(solution_str: str, ground_truth: int, extra_info: dict[str, object]) -> float:
    """1 if the reply ends within the length limit, and its last number is the sum."""
    numbers = re.findall(r"\d+", solution_str)
    has_ended = extra_info["finish_reason"] == "stop"
    return float(has_ended and numbers[-1:] == [str(ground_truth)])


def write_prompts(path: Path, pairs: list[tuple[int, int]]) -> None:
    """Each pair in both of its orders, so that no held-out sum is trained on."""
    with path.open("w") as file:
        for pair in pairs:
            for a, b in sorted({pair, pair[::-1]}):
                chat = [{"role": "user", "content": f"What is {a} + {b}?"}]
                print(json.dumps({"data_source": "addition", "prompt": chat, "answer": a + b}), file=file)


def main(folder: Path) -> None:
    pairs = [(a, b) for a in range(20) for b in range(a, 20)]
    random.Random(0).shuffle(pairs)
    folder.mkdir(parents=True, exist_ok=True)
    write_prompts(folder / "test.jsonl", pairs[:HELD_OUT_PAIRS])
    write_prompts(folder / "train.jsonl", pairs[HELD_OUT_PAIRS:])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
