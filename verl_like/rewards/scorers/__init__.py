"""The built-in scorers, chosen by a row's data source."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from verl_like.rewards.scorers import code, geo3k, gsm8k, math_boxed, math_dapo, math_verify, search_qa

Scorer = Callable[[str, Any], Any]

SCORERS: dict[str, Scorer] = {
    "openai/gsm8k": gsm8k.compute_score,
    "lighteval/MATH": math_boxed.compute_score,
    "DigitalLearningGmbH/MATH-lighteval": math_boxed.compute_score,
    "HuggingFaceH4/MATH-500": math_boxed.compute_score,
    "math_dapo": math_dapo.compute_score,
    "math": math_dapo.compute_score,
    "math_dapo_reasoning": math_dapo.compute_score,
    "aime*": math_dapo.compute_score,
    "hiyouga/geometry3k": geo3k.compute_score,
    "searchR1_*": search_qa.compute_score,
    "numina_*": math_verify.compute_score,
    "codecontests": code.compute_score,
    "apps": code.compute_score,
    "codeforces": code.compute_score,
    "taco": code.compute_score,
}


def scorer_for(data_source: str) -> Scorer | None:
    for pattern, scorer in SCORERS.items():
        if fnmatchcase(data_source, pattern):
            return scorer
    return None


def default_compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    *_: Any,
    sandbox_fusion_url: str = "",
    memory_limit_mb: int = 0,
    **__: Any,
) -> Any:
    scorer = scorer_for(data_source)
    if scorer is None:
        raise NotImplementedError(f"There is no built-in scorer for the data source {data_source!r}.")
    if scorer is code.compute_score:
        return code.compute_score(solution_str, ground_truth, sandbox_fusion_url, memory_limit_mb)
    return scorer(solution_str, ground_truth)


async def score_without_blocking(data_source: str, solution_str: str, ground_truth: Any, *_: Any, **__: Any) -> Any:
    """Internal. The same scores, and many solutions can wait for a sandbox's server at once."""
    if scorer_for(data_source) is code.compute_score:
        return await code.compute_score_async(solution_str, ground_truth)
    return default_compute_score(data_source, solution_str, ground_truth)


_default_compute_score = default_compute_score  # its name up to verl 0.3
