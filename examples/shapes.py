"""A task with pictures: count the discs. `python examples/shapes.py FOLDER` draws them, and writes the prompts."""

import json
import random
import re
import sys
from pathlib import Path

SIDE, CELLS = 224, 3
QUESTION = "<image>How many discs are there? Answer with a digit."


def compute_score(solution_str: str, ground_truth: int) -> float:
    return float(re.findall(r"\d+", solution_str)[:1] == [str(ground_truth)])


def write_prompts(folder: Path) -> None:
    from PIL import Image, ImageDraw

    draw, cell = random.Random(0), SIDE // CELLS
    folder.mkdir(parents=True, exist_ok=True)
    for split, size in {"train": 256, "test": 32}.items():
        rows = []
        for index in range(size):
            image, count, name = Image.new("RGB", (SIDE, SIDE), "white"), draw.randint(1, 6), f"{split}-{index}.png"
            for place in draw.sample(range(CELLS**2), count):
                x, y = place % CELLS * cell, place // CELLS * cell
                ImageDraw.Draw(image).ellipse((x + 8, y + 8, x + cell - 8, y + cell - 8), draw.choice(["red", "blue"]))
            image.save(folder / name)
            chat = [{"role": "user", "content": QUESTION}]
            rows.append({"data_source": "shapes", "prompt": chat, "images": [name], "answer": count})
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_prompts(Path(sys.argv[1]))
