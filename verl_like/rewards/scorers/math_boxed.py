"""MATH (Hendrycks et al., 2021): the last `\\boxed` answer, compared as text after both sides are normalised."""

import re
from typing import Any

_DROPPED = re.compile(r"\n|\\!|\\left|\\right|\^\{\\circ\}|\^\\circ|\\\$|\\%")


def last_boxed_only_string(text: str) -> str | None:
    """With its `\\boxed`."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)\s*", text))
    if not boxes:
        return None
    box = boxes[-1]
    if not text.startswith("{", box.end()):
        return text[box.start() :].partition("$")[0]
    depth = 0
    for brace in re.finditer("[{}]", text[box.end() :]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[box.start() : box.end() + brace.end()]
    return None


def remove_boxed(boxed: str) -> str:
    content = re.sub(r"^\\(?:boxed|fbox)\s*", "", boxed)
    return content[1:-1] if content.startswith("{") else content


def boxed_answer(text: str) -> str | None:
    boxed = last_boxed_only_string(text)
    return None if boxed is None else remove_boxed(boxed)


def with_braces(answer: str) -> str:
    """`\\sqrt3` and `\\frac12` in their long forms."""
    answer = re.sub(r"\\sqrt([^{\[\\])", r"\\sqrt{\1}", answer)
    answer = re.sub(r"\\frac([^{\\])([^{\\])", r"\\frac{\1}{\2}", answer)
    return re.sub(r"\\frac([^{\\])(?=\{)", r"\\frac{\1}", answer)


def strip_string(answer: str) -> str:
    answer = answer.replace("\\\\", "\\")
    answer = _DROPPED.sub("", answer)
    answer = answer.partition("\\text{ ")[0]  # a unit
    answer = re.sub(r"\\[td]frac", r"\\frac", answer)
    answer = re.sub(r"(^|[ {])\.", r"\g<1>0.", answer)  # .5 becomes 0.5
    sides = answer.split("=")
    if len(sides) == 2 and len(sides[0]) <= 2:  # x = 3
        answer = sides[1]
    answer = with_braces(answer.replace(" ", ""))
    if answer == "0.5":
        answer = "1/2"
    return re.sub(r"^(-?\d+)/(\d+)$", r"\\frac{\1}{\2}", answer)


def is_equiv(first: str | None, second: str | None) -> bool:
    return first is not None and second is not None and strip_string(first) == strip_string(second)


def compute_score(solution_str: str, ground_truth: Any) -> float:
    return float(is_equiv(boxed_answer(solution_str), str(ground_truth)))
