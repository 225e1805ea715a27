"""Train one small model with each engine, on the same task.

    python -m scripts.compare_engines [KEY=VALUE ...]
    python -m trainer.plot outputs/engines/{native,vllm} --metrics critic/score/mean actor/entropy --output engines.png

The task is to reverse six digits. The supervised start learns from a teacher who gets a quarter of the digits wrong.
"""

import random
import string
import subprocess
import sys
from pathlib import Path

FOLDER = Path("outputs/engines").resolve()
DIGITS = 6
TEACHER_ERRORS = 0.25
A = "actor_rollout_ref"


def compute_score(solution_str: str, ground_truth: str) -> bool:
    return solution_str == ground_truth


def problem(draw: random.Random) -> tuple[str, str]:
    digits = "".join(draw.choices(string.digits, k=DIGITS))
    return digits + "=", digits[::-1]


def demonstration(draw: random.Random) -> tuple[str, str]:
    """A prompt and the teacher's answer."""
    prompt, right_answer = problem(draw)
    answer = ""
    for digit in right_answer:
        if draw.random() < TEACHER_ERRORS:
            answer += draw.choice(string.digits)
        else:
            answer += digit
    return prompt, answer


def prepare() -> None:
    # The reward's process imports this file too, and needs neither of these.
    from scripts.toy_policy import train_supervised
    from verl_like.commands.synthetic import write_prompts

    draw = random.Random(0)
    train_supervised(FOLDER / "model", lambda: demonstration(draw))
    write_prompts(FOLDER / "prompts.jsonl", (problem(draw) for _ in range(4096)))


def start(engine: str) -> subprocess.Popen[bytes]:
    settings = f"""
        algorithm.adv_estimator=grpo data.train_batch_size=32 data.max_prompt_length=8 data.max_response_length=8
        {A}.actor.optim.lr=1.5e-4 {A}.actor.use_torch_compile=false {A}.rollout.n=8 {A}.rollout.name={engine}
        trainer.n_gpus_per_node=1 trainer.val_before_train=false trainer.total_training_steps=60 trainer.logger=file
    """.split()
    paths = {
        "data.train_files": FOLDER / "prompts.jsonl",
        "reward.custom_reward_function.path": Path(__file__).resolve(),
        f"{A}.model.path": FOLDER / "model",
        "trainer.default_local_dir": FOLDER / engine,
    }
    (FOLDER / engine / "metrics.jsonl").unlink(missing_ok=True)
    settings += [f"{key}={path}" for key, path in paths.items()]
    return subprocess.Popen([sys.executable, "-m", "trainer.main_ppo", *settings, *sys.argv[1:]])


if __name__ == "__main__":
    prepare()
    runs = [start("native"), start("vllm")]  # the model is so small that both fit one device
    sys.exit(max(abs(run.wait()) for run in runs))
