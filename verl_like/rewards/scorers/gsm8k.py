"""GSM8K (Cobbe et al., 2021): the number after the last `#### `."""

import re
from typing import Any

_MARKED = re.compile(r"#### (-?[0-9.,]+)")
_ANYWHERE = re.compile(r"-?[0-9.,]+")


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    """`flexible` takes the last number, marked or not."""
    if method not in ("strict", "flexible"):
        raise ValueError(f"method must be strict or flexible, not {method!r}")
    pattern = _MARKED if method == "strict" else _ANYWHERE
    numbers = [number for number in pattern.findall(solution_str) if number.strip("-.,")]
    return numbers[-1].replace(",", "") if numbers else None


def compute_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    """The answers are compared as text. The ground truth is the number, or a whole reference solution."""
    answer = extract_solution(solution_str, method)
    if answer is None:
        return 0.0
    truth = extract_solution(str(ground_truth)) or str(ground_truth).strip().replace(",", "")
    return score if answer == truth else format_score
