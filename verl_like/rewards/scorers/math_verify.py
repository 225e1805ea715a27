"""Symbolic comparison by Hugging Face's Math-Verify, from the `math-verify` extra."""

import importlib.util
from typing import Any


def is_installed() -> bool:
    return importlib.util.find_spec("math_verify") is not None


def compute_score(solution_str: str, ground_truth: Any) -> float:
    if not is_installed():
        raise ModuleNotFoundError("Math-Verify is not installed. Install the `math-verify` extra.")
    from math_verify import parse, verify

    return float(verify(parse(f"\\boxed{{{ground_truth}}}"), parse(solution_str)))
