"""Geometry3K (Lu et al., 2021): mostly the boxed answer, and a little for thinking before it."""

import re
from fractions import Fraction
from typing import Any

from verl_like.rewards.scorers.math_boxed import boxed_answer, strip_string


def format_reward(predict_str: str) -> float:
    thought, _, rest = predict_str.partition("</think>")
    return float(thought.startswith("<think>") and "}" in rest.partition("\\boxed{")[2])


def acc_reward(predict_str: str, ground_truth: Any, use_boxed: bool = True) -> float:
    """Equal as normalised text, or as numbers."""
    answer = boxed_answer(predict_str) if use_boxed else predict_str
    return float(answer is not None and _value(answer) == _value(str(ground_truth)))


def compute_score(predict_str: str, ground_truth: Any, use_boxed: bool = True, format_score: float = 0.1) -> float:
    accuracy = acc_reward(predict_str, ground_truth, use_boxed)
    return (1 - format_score) * accuracy + format_score * format_reward(predict_str)


def _value(answer: str) -> Fraction | str:
    text = strip_string(answer.replace("°", "").replace(" ", "") if "\\text" not in answer else answer)
    number = re.sub(r"^(-?)\\frac\{(-?\d+)\}\{(\d+)\}$", r"\1\2/\3", text)
    return Fraction(number) if re.fullmatch(r"-?\d{1,30}(\.\d{1,30}|/[1-9]\d{0,30})?", number) else text.lower()
