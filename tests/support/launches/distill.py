"""Tiny teachers, and rows of the data sources that they teach."""

from support.distillation import TEACHERS, text_teacher_of_a_vlm
from support.models import tiny
from support.runs import column, read_rows, write_rows
from support.vision import tiny_vlm


def changes(config, folder, cleanups):
    if list(config.distillation.teachers) == ["teacher_model"]:
        return [f"{TEACHERS}.teacher_model.model_path={tiny('llama', seed=1)}"]

    rows = read_rows(folder / "rows.jsonl")
    for row in rows:
        row["data_source"] = "hiyouga/geometry3k" if row.get("images") else "openai/gsm8k"
    write_rows(folder / "rows.jsonl", rows)
    return [
        f"{TEACHERS}.gsm8k.model_path={text_teacher_of_a_vlm()}",
        f"{TEACHERS}.geo3k.model_path={tiny_vlm(seed=1)}",
        "data.train_batch_size=4",  # so that the two steps take every row
    ]


def check(steps):
    assert min(column(steps, "actor/distillation/abs_loss")) > 0.01
    assert min(column(steps, "actor/grad_norm")) > 0
