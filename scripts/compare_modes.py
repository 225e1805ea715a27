"""Train one small model in each mode, with three seeds, on a task whose right answers differ tenfold in length.

    python -m scripts.compare_modes [KEY=VALUE ...]

It prints each run's final scores, and draws outputs/modes/modes.png. The prompt `S7=` asks for the digit after 7,
twice, and `L7=` for the same digit twenty times. The supervised start learns from a teacher who often gets the digit
wrong, and who often mixes up the two lengths. A trainer that favoured short responses would lose the long answers.
"""

import itertools
import json
import random
import string
import sys
from pathlib import Path
from statistics import fmean

from scripts.toy_policy import train_supervised
from verl_like.commands.cli import parse_settings
from verl_like.commands.synthetic import write_prompts
from verl_like.config import load_config
from verl_like.controller import ResourcePool, connect
from verl_like.trainer.ppo_job import PpoJob
from verl_like.trainer.run import run

FOLDER = Path("outputs/modes").resolve()
MODES = ("sync", "colocate_async", "separate_async")
SEEDS = (1, 2, 3)
LENGTHS = {"S": 2, "L": 20}
TEACHER_ERRORS = 0.4  # in the digit, and again in the length
STEPS = 40
FINAL_STEPS = 5
A = "actor_rollout_ref"


def compute_score(solution_str: str, ground_truth: str) -> dict[str, float]:
    score = float(solution_str == ground_truth)
    return {"score": score, "long" if len(ground_truth) == LENGTHS["L"] else "short": score}


def problem(draw: random.Random) -> tuple[str, str]:
    kind = draw.choice(list(LENGTHS))
    digit = draw.randrange(10)
    return f"{kind}{digit}=", str((digit + 1) % 10) * LENGTHS[kind]


def teachers_example(draw: random.Random) -> tuple[str, str]:
    prompt, answer = problem(draw)
    digit = draw.choice(string.digits) if draw.random() < TEACHER_ERRORS else answer[0]
    length = sum(LENGTHS.values()) - len(answer) if draw.random() < TEACHER_ERRORS else len(answer)
    return prompt, digit * length


def train(pool: ResourcePool, mode: str, seed: int) -> list[dict[str, float]]:
    """Each step's metrics."""
    folder = FOLDER / f"{mode}_{seed}"
    (folder / "metrics.jsonl").unlink(missing_ok=True)
    settings = {
        "algorithm.adv_estimator": "grpo",
        "data.train_files": str(FOLDER / "prompts.jsonl"),
        "data.train_batch_size": 8,
        "data.max_prompt_length": 4,
        "data.max_response_length": 24,
        "data.seed": seed,
        "reward.custom_reward_function.path": str(Path(__file__).resolve()),
        f"{A}.model.path": str(FOLDER / "model"),
        f"{A}.actor.optim.lr": 1e-4,
        f"{A}.actor.use_torch_compile": False,
        f"{A}.rollout.name": "native",
        f"{A}.rollout.n": 8,
        f"{A}.rollout.seed": seed,
        f"{A}.rollout.nnodes": int(mode == "separate_async"),
        "trainer.v1.trainer_mode": mode,
        "trainer.val_before_train": False,
        "trainer.total_training_steps": STEPS,
        "trainer.logger": "file",
        "trainer.default_local_dir": str(folder),
    }
    run(load_config(settings | parse_settings(sys.argv[1:])), PpoJob, pool)
    return [json.loads(line)["data"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def plot(runs: dict[tuple[str, int], list[dict[str, float]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    by_step, by_seconds = figure.subplots(1, 2, sharey=True)
    for (mode, seed), steps in runs.items():
        scores = [metrics["critic/score/mean"] for metrics in steps]
        seconds = itertools.accumulate(metrics["timing_s/step"] for metrics in steps)
        style = {"color": f"C{MODES.index(mode)}", "linewidth": 1, "label": mode if seed == SEEDS[0] else None}
        by_step.plot(range(1, len(steps) + 1), scores, **style)
        by_seconds.plot(list(seconds), scores, **style)
    by_step.set(xlabel="step", ylabel="score")
    by_seconds.set(xlabel="seconds")
    by_step.legend()
    figure.savefig(FOLDER / "modes.png", dpi=90)


def main() -> None:
    draw = random.Random(0)
    train_supervised(FOLDER / "model", lambda: teachers_example(draw))
    write_prompts(FOLDER / "prompts.jsonl", (problem(draw) for _ in range(1024)))
    runs = {}
    with connect(), ResourcePool(ranks_per_node=1) as pool:
        for seed, mode in itertools.product(SEEDS, MODES):
            steps = train(pool, mode, seed)
            runs[mode, seed] = steps
            short, long = (
                fmean(metrics[name] for metrics in steps[-FINAL_STEPS:] if name in metrics)
                for name in ("reward/short/mean", "reward/long/mean")
            )
            first = steps[0]["critic/score/mean"]
            print(f"{mode}, seed {seed}: from {first:.2f} to {short:.3f} (short) and {long:.3f} (long)", flush=True)
    plot(runs)


if __name__ == "__main__":
    main()
