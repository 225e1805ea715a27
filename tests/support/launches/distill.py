"""Tiny teachers, and rows of the data sources that they teach."""

import shutil

from support.models import tiny
from support.runs import column, read_rows, write_rows
from support.vision import tiny_vlm

TEACHERS = "distillation.teacher_models"


def changes(config, folder, cleanups):
    if list(config.distillation.teachers) == ["teacher_model"]:
        return [f"{TEACHERS}.teacher_model.model_path={tiny('llama', seed=1)}"]

    # As in the launch, the teacher of GSM8K takes only text, and has the tokenizer of the student, which sees images.
    text_teacher = shutil.copytree(tiny("llama", seed=1), folder / "text_teacher")
    for file in tiny_vlm().glob("tokenizer*"):
        shutil.copy(file, text_teacher)
    rows = read_rows(folder / "rows.jsonl")
    for row in rows:
        row["data_source"] = "hiyouga/geometry3k" if row.get("images") else "openai/gsm8k"
    write_rows(folder / "rows.jsonl", rows)
    return [
        f"{TEACHERS}.gsm8k.model_path={text_teacher}",
        f"{TEACHERS}.geo3k.model_path={tiny_vlm(seed=1)}",
        "data.train_batch_size=4",  # so that the two steps take every row
    ]


def check(steps):
    assert min(column(steps, "actor/distillation/abs_loss")) > 0.01
    assert min(column(steps, "actor/grad_norm")) > 0
