"""Teach a small model a guessing game, through an agent that calls it with the `openai` package.

    python -m scripts.learn_game [KEY=VALUE ...]

The secret is a digit from 1 to 7, and the model has three guesses. The prompt `?17` gives the range, and each wrong
guess is answered with `<` or `>`. Before the third, the agent replaces the history with the range that is left. Only
a binary search always wins. The supervised start learns from a teacher who mostly ignores the hints.
"""

import random
import shutil
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import verl_like
from scripts.toy_policy import train_supervised
from verl_like.commands.cli import parse_settings
from verl_like.commands.synthetic import END

FOLDER = Path("outputs/game").resolve()
DIGITS = range(1, 8)
GUESSES = 3
TEACHER_ATTENTION = 0.3  # how often it keeps to the range that is left
STEPS = 60
STEPS_PER_FIGURE = 10


async def agent(client: Any, row: dict[str, Any]) -> float:
    left = DIGITS
    messages = [{"role": "user", "content": question(left)}]
    for turn in range(1, GUESSES + 1):
        if turn == GUESSES:
            messages = [{"role": "user", "content": question(left)}]
        answer = await client.chat.completions.create(model="policy", messages=messages, max_tokens=2)
        message = answer.choices[0].message
        if message.content not in map(str, DIGITS):
            return 0.0
        guess = int(message.content)
        if guess == row["secret"]:
            return 1.0
        left = narrowed(left, guess, row["secret"])
        messages += [message, {"role": "user", "content": hint(guess, row["secret"])}]
    return 0.0


def question(left: range) -> str:
    return f"?{left[0]}{left[-1]}"


def hint(guess: int, secret: int) -> str:
    return "<" if secret < guess else ">"


def narrowed(left: range, guess: int, secret: int) -> range:
    if secret < guess:
        return range(left.start, min(left.stop, guess))
    return range(max(left.start, guess + 1), left.stop)


def teachers_example(draw: random.Random) -> tuple[str, str]:
    """The first two guesses of a game, or its last."""

    def guess_in(left: range) -> int:
        return draw.choice(left if draw.random() < TEACHER_ATTENTION else DIGITS)

    secret, first = draw.sample(DIGITS, 2)
    left = narrowed(DIGITS, first, secret)
    second = guess_in(left)
    if second == secret or draw.random() < 0.5:
        return question(DIGITS), f"{first}{END}{hint(first, secret)}{second}"
    left = narrowed(left, second, secret)
    return question(left), str(guess_in(left))


def main() -> None:
    if not (FOLDER / "model/config.json").exists():
        draw = random.Random(0)
        train_supervised(FOLDER / "model", lambda: teachers_example(draw))
    shutil.rmtree(FOLDER / "run", ignore_errors=True)
    rows = [{"prompt": [{"role": "user", "content": question(DIGITS)}], "secret": secret} for secret in DIGITS]
    settings = {
        "adv_estimator": "grpo",
        "train_batch_size": len(rows),
        "n": 8,
        "lr": 3e-4,
        "max_prompt_length": 4,
        "max_response_length": 8,
        "total_training_steps": STEPS,
        "total_epochs": STEPS,
        "test_freq": STEPS_PER_FIGURE,
        "use_torch_compile": False,
        "logger": [],
        "actor_rollout_ref.rollout.name": "native",
    }
    settings |= parse_settings(sys.argv[1:])
    result = verl_like.train(FOLDER / "model", rows, val_data=rows, agent=agent, output_dir=FOLDER / "run", **settings)

    scores = result.curve("critic/score/mean")
    print(f"step 1: won {scores[1]:.2f}; {fmean(result.curve('timing_s/step').values()):.1f} s a step")
    for step, greedy in result.curve("val-core/default/reward/mean@1").items():
        recent = [score for each, score in scores.items() if step - STEPS_PER_FIGURE < each <= step]
        sampled = f", and {fmean(recent):.2f} in the last {len(recent)} steps of training" if recent else ""
        print(f"step {step}: won {greedy:.2f} greedily{sampled}")


if __name__ == "__main__":
    main()
