"""A step's samples as JSON Lines."""

import contextlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from verl_like.agents.episode import Episode
from verl_like.algorithms.episodes import episode_sums, first_sequences
from verl_like.batch import Batch
from verl_like.data.tokenizer import Tokenizer
from verl_like.sampling.samples import Sample

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _PromptText:
    plain: str
    raw: str  # with its special tokens


def write(
    folder: str | None, step: int, samples: Sequence[Sample], tokenizer: Tokenizer, batch: Batch | None = None
) -> None:
    """`advantage` is the mean over the response's trained tokens. A reward extra never replaces one of our fields."""
    if folder is None:
        return

    @lru_cache(1)  # the samples of a group are adjacent
    def prompt_text(ids: tuple[int, ...]) -> _PromptText:
        return _PromptText(tokenizer.decode(ids), tokenizer.decode(ids, special_tokens=True))

    rows = [_row(step, sample, prompt_text(tuple(sample.prompt_ids.tolist())), tokenizer) for sample in samples]
    if batch is not None:
        sums = batch.compute_per_sample(lambda part: part.sum_per_sample(part.advantages), "advantages")
        advantages = episode_sums(batch, sums) / episode_sums(batch, batch.policy_lengths).clamp(min=1)
        groups = batch.groups[first_sequences(batch)]
        for row, group, advantage in zip(rows, groups.tolist(), advantages.tolist(), strict=True):
            row |= {"group": group, "advantage": advantage}
    path = Path(folder).expanduser() / f"{step}.jsonl"
    try:
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    except OSError as error:
        log.warning("%s cannot be written, and the run goes on without it: %s.", path, error)
        with contextlib.suppress(OSError):  # half of a dump would only take room, and fail to open
            path.unlink()


def _row(step: int, sample: Sample, prompt: _PromptText, tokenizer: Tokenizer) -> dict[str, Any]:
    attempt = sample.attempt
    outcome = sample.outcome
    record = sample.prompt.record
    fields = {
        "input": prompt.plain,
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
        "raw_input": prompt.raw,
        "raw_output": tokenizer.decode(sample.completion.token_ids.tolist(), special_tokens=True),
    }
    if attempt.row:
        fields["row"] = attempt.row
    if isinstance(sample.completion, Episode) and sample.completion.earlier:
        fields["earlier_sequences"] = [_raw_texts(sequence, tokenizer) for sequence in sample.completion.earlier]
    return fields | {name: value for name, value in outcome.extras.items() if name not in fields}


def _raw_texts(sequence: Episode, tokenizer: Tokenizer) -> dict[str, str]:
    return {
        "raw_input": tokenizer.decode(sequence.prompt_ids.tolist(), special_tokens=True),
        "raw_output": tokenizer.decode(sequence.token_ids.tolist(), special_tokens=True),
    }
