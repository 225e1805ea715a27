"""Teach a small model a game of three turns, through an agent that calls it with the `openai` package.

    python -m scripts.learn_game [KEY=VALUE ...]

A secret digit lies in one of two boxes, and the prompt `?L` or `?R` says in which. The model opens a box with `l` or
`r`, and is shown a digit. It writes a note. The agent then replaces the history with that note, and the model wins if
it names the secret. So its first two turns earn a reward only through another sequence.

The supervised start learns from a teacher who opens a box at random, and who often miscopies a digit.
"""

import random
import shutil
import string
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import verl_like
from scripts.toy_policy import train_supervised
from verl_like.commands.cli import parse_settings
from verl_like.commands.synthetic import END

FOLDER = Path("outputs/game").resolve()
BOXES = "lr"
TEACHER_ERRORS = 0.4
STEPS = 50
STEPS_PER_FIGURE = 10


async def agent(client: Any, row: dict[str, Any]) -> float:
    async def ask(messages: list[Any]) -> Any:
        completion = await client.chat.completions.create(model="policy", messages=messages, max_tokens=2)
        return completion.choices[0].message

    opening = await ask(row["raw_prompt"])
    shown = row["secret"] if opening.content == row["box"] else row["decoy"]
    note = await ask([*row["raw_prompt"], opening, user(shown)])
    answer = await ask([user(f"?{note.content}")])
    return float(answer.content == row["secret"])


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def game(draw: random.Random) -> dict[str, Any]:
    box = draw.choice(BOXES)
    secret, decoy = draw.sample(string.digits, 2)
    return {"prompt": [user(f"?{box.upper()}")], "box": box, "secret": secret, "decoy": decoy}


def teachers_example(draw: random.Random) -> tuple[str, str]:
    """The first two turns of a game, or its last."""
    digit = draw.choice(string.digits)
    copy = draw.choice(string.digits) if draw.random() < TEACHER_ERRORS else digit
    if draw.random() < 0.5:
        return f"?{digit}", copy
    return f"?{draw.choice(BOXES).upper()}", f"{draw.choice(BOXES)}{END}{digit}{copy}"


def main() -> None:
    draw = random.Random(0)
    train_supervised(FOLDER / "model", lambda: teachers_example(draw))
    rows = [game(draw) for _ in range(512)]
    settings = {
        "adv_estimator": "grpo",
        "train_batch_size": 8,
        "n": 8,
        "lr": 1e-3,
        "max_prompt_length": 8,
        "max_response_length": 8,
        "total_training_steps": STEPS,
        "use_torch_compile": False,
        "logger": "file",
        "actor_rollout_ref.rollout.name": "native",
    }
    settings |= parse_settings(sys.argv[1:])
    shutil.rmtree(FOLDER / "run", ignore_errors=True)
    result = verl_like.train(FOLDER / "model", rows, agent=agent, output_dir=FOLDER / "run", **settings)

    scores = list(result.curve("critic/score/mean").values())
    print(f"step 1: won {scores[0]:.2f}")
    for start in range(0, len(scores), STEPS_PER_FIGURE):
        recent = scores[start : start + STEPS_PER_FIGURE]
        print(f"steps {start + 1} to {start + len(recent)}: won {fmean(recent):.2f}")
    print(f"{fmean(result.curve('timing_s/step').values()):.1f} s a step")


if __name__ == "__main__":
    main()
