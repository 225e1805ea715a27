"""A step's samples as JSON Lines."""

import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from verl_like.batch import Batch
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import RunError
from verl_like.sampling.samples import Sample


def write(
    folder: str | None, step: int, samples: Sequence[Sample], tokenizer: Tokenizer, batch: Batch | None = None
) -> None:
    """`advantage` is the mean over the response's trained tokens. A reward extra never replaces one of our fields."""
    if folder is None:
        return
    decoded = lru_cache(1)(tokenizer.decode)  # the samples of a group are adjacent
    rows = [_row(step, sample, decoded(tuple(sample.prompt_ids.tolist()))) for sample in samples]
    if batch is not None:
        advantages = batch.sum_per_sample(batch.advantages) / batch.policy_lengths.clamp(min=1)
        for row, group, advantage in zip(rows, batch.groups.tolist(), advantages.tolist(), strict=True):
            row |= {"group": group, "advantage": advantage}
    path = Path(folder).expanduser() / f"{step}.jsonl"
    try:
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    except OSError as error:
        raise RunError(f"{path} cannot be written: {error}.") from None


def _row(step: int, sample: Sample, prompt: str) -> dict[str, Any]:
    attempt, outcome, record = sample.attempt, sample.outcome, sample.prompt.record
    fields = {
        "input": prompt,
        "output": attempt.solution_str,
        "gts": attempt.ground_truth,
        "score": outcome.score,
        "step": step,
        "source_file": record.file,
        "source_row": record.number,
        "group": sample.group,
        "finish_reason": sample.completion.finish_reason,
        "reward_failure": outcome.failure,
        "data_source": attempt.data_source,
        "extra_info": attempt.extra_info,
    }
    fields |= {"row": attempt.row} if attempt.row else {}
    return fields | {name: value for name, value in outcome.extras.items() if name not in fields}
