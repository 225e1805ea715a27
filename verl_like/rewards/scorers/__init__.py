"""The built-in scorers, chosen by a row's data source."""

from collections.abc import Callable
from typing import Any

from verl_like.rewards.scorers import gsm8k

Scorer = Callable[[str, Any], Any]
SCORERS: dict[str, Scorer] = {"openai/gsm8k": gsm8k.compute_score}


def scorer_for(data_source: str) -> Scorer | None:
    return SCORERS.get(data_source)


def default_compute_score(data_source: str, solution_str: str, ground_truth: Any, *_: Any, **__: Any) -> Any:
    scorer = scorer_for(data_source)
    if scorer is None:
        raise NotImplementedError(f"There is no built-in scorer for the data source {data_source!r}.")
    return scorer(solution_str, ground_truth)
