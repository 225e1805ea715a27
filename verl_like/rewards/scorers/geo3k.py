"""Geometry3K (Lu et al., 2021): mostly the boxed answer, and a little for thinking before it."""

import re
from fractions import Fraction
from typing import Any

from verl_like.rewards.scorers.math_boxed import boxed_answer, strip_string

_LATEX_FRACTION = re.compile(r"^(-?)\\frac\{(-?\d+)\}\{(\d+)\}$")
_NUMBER = re.compile(r"-?\d{1,30}(\.\d{1,30}|/[1-9]\d{0,30})?")  # such as 3, 0.75 or 3/4


def format_reward(predict_str: str) -> float:
    thought, _, rest = predict_str.partition("</think>")
    _, _, in_box = rest.partition("\\boxed{")
    return float(thought.startswith("<think>") and "}" in in_box)


def acc_reward(predict_str: str, ground_truth: Any, use_boxed: bool = True) -> float:
    """Equal as normalised text, or as numbers."""
    answer = boxed_answer(predict_str) if use_boxed else predict_str
    return float(answer is not None and _value(answer) == _value(str(ground_truth)))


def compute_score(predict_str: str, ground_truth: Any, use_boxed: bool = True, format_score: float = 0.1) -> float:
    accuracy = acc_reward(predict_str, ground_truth, use_boxed)
    return (1 - format_score) * accuracy + format_score * format_reward(predict_str)


def _value(answer: str) -> Fraction | str:
    if "\\text" not in answer:
        answer = answer.replace("°", "").replace(" ", "")
    text = strip_string(answer)
    number = _LATEX_FRACTION.sub(r"\1\2/\3", text)
    return Fraction(number) if _NUMBER.fullmatch(number) else text.lower()
