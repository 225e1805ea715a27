"""An environment in which the model guesses a number from hints. Run as a script, it writes the rows.

python examples/agents/guessing.py FOLDER
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

HIGHEST = 100
GUESSES = 7
COST_OF_A_MISS = 0.05
RULES = f"I think of a number from 1 to {HIGHEST}. You have {GUESSES} guesses. Answer with one number at a time."


class Guessing:
    def reset(self, row: dict[str, Any]) -> None:
        self.secret = row["secret"]
        self.guesses = 0

    def step(self, action: str) -> tuple[str, float, bool]:
        self.guesses += 1
        numbers = re.findall(r"[0-9]{1,9}", action)
        if not numbers:
            hint = "That is no number."
        elif int(numbers[-1]) == self.secret:
            return "Right.", 1.0, True
        else:
            hint = "Higher." if int(numbers[-1]) < self.secret else "Lower."
        return hint, -COST_OF_A_MISS, self.guesses == GUESSES


def write_rows(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "games.jsonl").open("w") as file:
        for secret in range(1, HIGHEST + 1):
            print(json.dumps({"prompt": [{"role": "user", "content": RULES}], "secret": secret}), file=file)


if __name__ == "__main__":
    write_rows(Path(sys.argv[1]))
