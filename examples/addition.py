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
    return float(extra_info["finish_reason"] == "stop" and numbers[-1:] == [str(ground_truth)])


def row(a: int, b: int) -> dict[str, object]:
    # A string is used as it is. The chat template would add a system message, which is longer than the question.
    prompt = f"<|im_start|>user\nWhat is {a} + {b}?<|im_end|>\n<|im_start|>assistant\n"
    return {"data_source": "addition", "prompt": prompt, "answer": a + b}


def write_prompts(folder: Path) -> None:
    """A pair of numbers is held out in both of its orders."""
    pairs = [(a, b) for a in range(20) for b in range(a, 20)]
    random.Random(0).shuffle(pairs)
    folder.mkdir(parents=True, exist_ok=True)
    for name, chosen in {"test": pairs[:HELD_OUT_PAIRS], "train": pairs[HELD_OUT_PAIRS:]}.items():
        rows = [row(*order) for pair in chosen for order in sorted({pair, pair[::-1]})]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(found) + "\n" for found in rows))


if __name__ == "__main__":
    write_prompts(Path(sys.argv[1]))
