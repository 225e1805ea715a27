"""Distil SmolLM2-135M-Instruct from SmolLM2-360M-Instruct, and print each checkpoint's held-out KL to the teacher.

    python -m scripts.distillation_curve [KEY=VALUE ...]

The prompts are short questions on everyday topics, and the held-out ones are on topics that training never has. The
KL is measured with stock transformers, over the whole vocabulary, and so with none of the trainer's code.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from verl_like.commands.cli import parse_settings
from verl_like.config import Config, load_config
from verl_like.models.plain import plain_model
from verl_like.trainer.ppo_job import PpoJob
from verl_like.trainer.run import run

FOLDER = Path("outputs/distillation").resolve()
A = "actor_rollout_ref"
QUESTIONS = ("Tell me about {}.", "Why do {} matter?", "Give one fact about {}.", "Explain {} to a child.")
TRAINING_TOPICS = """
    rivers bees trains clouds libraries magnets forests bridges whales clocks deserts vaccines maps stars bicycles
    farms glaciers computers spiders taxes islands batteries museums earthquakes horses languages mirrors schools
    comets ships mushrooms elections rainbows robots teeth banks caves songs engines owls seasons hospitals lakes
    cameras ants laws storms potatoes airports dreams
"""
HELD_OUT_TOPICS = "volcanoes penguins telescopes newspapers tides windmills bones markets"
# The models' own chat template, without its default system message, which is longer than the question.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SETTINGS = {
    "distillation.enabled": True,
    "distillation.teacher_models.teacher_model.model_path": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "distillation.distillation_loss.loss_mode": "reverse_kl",
    "distillation.distillation_loss.use_task_rewards": False,
    "data.train_files": str(FOLDER / "train.jsonl"),
    "data.train_batch_size": 8,
    "data.max_prompt_length": 64,
    "data.max_response_length": 32,
    f"{A}.model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    f"{A}.model.custom_chat_template": TEMPLATE,
    f"{A}.actor.optim.lr": 2e-5,
    f"{A}.actor.checkpoint.save_contents": ["model", "hf_model"],
    f"{A}.rollout.name": "native",
    "trainer.n_gpus_per_node": 1,
    "trainer.val_before_train": False,
    "trainer.total_training_steps": 15,
    "trainer.save_freq": 5,
    "trainer.default_local_dir": str(FOLDER / "run"),
}


def chats_on(topics: str) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": question.format(topic)}] for topic in topics.split() for question in QUESTIONS]


def sample(model: Any, prompts: dict[str, Tensor], config: Config) -> list[tuple[Tensor, Tensor]]:
    """Each prompt's ids, and those of one response at temperature 1, up to its stop token."""
    torch.manual_seed(0)
    pure = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    sequences = model.generate(**prompts, max_new_tokens=config.data.max_response_length, **pure)
    stop_ids = torch.tensor(model.generation_config.eos_token_id)
    pairs = []
    for ids, mask, sequence in zip(prompts["input_ids"], prompts["attention_mask"], sequences, strict=True):
        response = sequence[len(ids) :]
        stops = torch.isin(response, stop_ids).nonzero()
        pairs.append((ids[mask.bool()], response[: int(stops[0]) + 1] if len(stops) else response))
    return pairs


def distributions(model: Any, pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """For each response, the log-probs of the whole vocabulary at each of its positions."""
    inputs = [torch.cat([prompt, response[:-1]]) for prompt, response in pairs]
    logits = model(torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)).logits
    return [
        own[len(prompt) - 1 : len(ids)].log_softmax(-1)
        for own, (prompt, _), ids in zip(logits, pairs, inputs, strict=True)
    ]


def mean_kl(students: list[Tensor], teachers: list[Tensor]) -> str:
    """KL(student, teacher) in nats per token, with its standard error over the responses."""
    sums = torch.stack([(ours.exp() * (ours - theirs)).sum() for ours, theirs in zip(students, teachers, strict=True)])
    lengths = torch.tensor([len(ours) for ours in students])
    mean = sums.sum() / lengths.sum()
    error = (sums - mean * lengths).norm() / lengths.sum()
    return f"{mean:.3f} +- {error:.3f}"


@torch.no_grad()
def print_curve(config: Config) -> None:
    start = config.actor_rollout_ref.model.path or ""
    tokenizer = AutoTokenizer.from_pretrained(start, padding_side="left")
    prompts = tokenizer.apply_chat_template(
        chats_on(HELD_OUT_TOPICS), chat_template=TEMPLATE, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    teacher = plain_model(config.distillation.teachers["teacher_model"].model_path or "")
    models = {0: start}
    for checkpoint in Path(config.trainer.default_local_dir or "").glob("global_step_*"):
        models[int(checkpoint.name.removeprefix("global_step_"))] = str(checkpoint / "actor/huggingface")

    print("| step | on its own responses | on the responses of step 0 |\n|---|---|---|")
    for step in sorted(models):
        student = plain_model(models[step])
        pairs = sample(student, prompts, config)
        teachers = distributions(teacher, pairs)
        if step == 0:
            first_pairs = pairs
            first_teachers = teachers
        on_own = mean_kl(distributions(student, pairs), teachers)
        on_first = mean_kl(distributions(student, first_pairs), first_teachers)
        print(f"| {step} | {on_own} | {on_first} |", flush=True)


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    rows = [json.dumps({"prompt": chat}) + "\n" for chat in chats_on(TRAINING_TOPICS)]
    (FOLDER / "train.jsonl").write_text("".join(rows))
    config = load_config(SETTINGS | parse_settings(sys.argv[1:]))
    status = run(config, PpoJob)
    if status:
        sys.exit(status)
    print_curve(config)


if __name__ == "__main__":
    main()
