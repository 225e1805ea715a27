"""Train one small model with each engine, on the same task.

    python scripts/compare_engines.py [KEY=VALUE ...]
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
SUPERVISED_STEPS = 300
A = "actor_rollout_ref"


def compute_score(solution_str: str, ground_truth: str) -> bool:
    return solution_str == ground_truth


def problem(draw: random.Random) -> tuple[str, str]:
    digits = "".join(draw.choices(string.digits, k=DIGITS))
    return digits + "=", digits[::-1]


def demonstration(draw: random.Random) -> str:
    """A prompt with the teacher's answer."""
    text, answer = problem(draw)
    for digit in answer:
        if draw.random() < TEACHER_ERRORS:
            text += draw.choice(string.digits)
        else:
            text += digit
    return text


def prepare() -> None:
    import torch
    from transformers import Qwen2Config, Qwen2ForCausalLM

    from verl_like.commands.synthetic import END, write_prompts, write_tokenizer

    draw = random.Random(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = write_tokenizer(FOLDER / "model", [])
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = Qwen2ForCausalLM(Qwen2Config(**sizes, num_hidden_layers=2, vocab_size=384, eos_token_id=0)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(SUPERVISED_STEPS):
        texts = [demonstration(draw) + END for _ in range(64)]
        ids = tokenizer(texts, return_tensors="pt").input_ids.to(device)
        labels = ids.clone()
        labels[:, : DIGITS + 1] = -100  # the prompt is not trained
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(FOLDER / "model")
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
