"""A task with images: count the discs. `python examples/shapes.py FOLDER` draws them, and writes the prompts."""

import json
import random
import re
import sys
from pathlib import Path

SIDE = 224  # pixels
CELLS = 3  # on a side
MARGIN = 8
QUESTION = "<image>How many discs are there? Answer with a digit."


def compute_score(solution_str: str, ground_truth: int) -> float:
    return float(re.findall(r"\d+", solution_str)[:1] == [str(ground_truth)])


def draw_discs(path: Path, count: int, generator: random.Random) -> None:
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (SIDE, SIDE), "white")
    cell = SIDE // CELLS
    for place in generator.sample(range(CELLS**2), count):
        left = place % CELLS * cell
        top = place // CELLS * cell
        box = (left + MARGIN, top + MARGIN, left + cell - MARGIN, top + cell - MARGIN)
        ImageDraw.Draw(image).ellipse(box, generator.choice(["red", "blue"]))
    image.save(path)


def write_prompts(folder: Path) -> None:
    generator = random.Random(0)
    chat = [{"role": "user", "content": QUESTION}]
    folder.mkdir(parents=True, exist_ok=True)
    for split, size in {"train": 256, "test": 32}.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for index in range(size):
                name = f"{split}-{index}.png"
                count = generator.randint(1, 6)
                draw_discs(folder / name, count, generator)
                row = {"data_source": "shapes", "prompt": chat, "images": [name], "answer": count}
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    write_prompts(Path(sys.argv[1]))
