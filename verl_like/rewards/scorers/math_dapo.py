"""DAPO's maths (Yu et al., 2025): the rest of the line after the last `Answer:`, or else the last `\\boxed` answer.

Both sides are normalised in the manner of Minerva (Lewkowycz et al., 2022).
"""

import re
from typing import Any

from verl_like.rewards.scorers.math_boxed import boxed_answer, last_boxed_only_string, remove_boxed, with_braces

__all__ = ["compute_score", "last_boxed_only_string", "normalize_final_answer", "remove_boxed"]

_UNITS = (
    "square ways integers dollars mph inches hours km units points feet minutes digits cents degrees cm gm pounds "
    "meters meals edges students childrentickets multiples"
)
_DROPPED = re.compile("|".join([*_UNITS.split(), r'\\l?dots|\^\{?\\circ\}?|\\[;!]|\{,\}|"|\\text\{[s.]?\}(?:\^[23])?']))


def normalize_final_answer(answer: str) -> str:
    answer = answer.rpartition("=")[2]
    answer = re.sub(r"\ban? ", "", answer)  # articles
    answer = answer.replace(".$", "$").replace("\\$", "")
    answer = re.sub(r"\\ |\s", "", answer)
    answer = answer.replace("mbox", "text")
    answer = answer.replace(",\\text{and}", ",").replace("\\text{and}", ",")
    answer = _DROPPED.sub("", answer)
    answer = _DROPPED.sub("", answer)  # again: dropping a unit leaves its empty \text
    formula = re.search(r"\$(.*?)\$", answer)
    if formula:
        answer = formula[1]
    answer = re.sub(r"\\(?:text|textbf|overline)\{(.*?)\}", r"\1", answer)
    answer = re.sub(r"\\boxed\{(.*)\}", r"\1", answer)
    answer = with_braces(answer).replace("$", "")
    without_commas = answer.replace(",", "")
    return without_commas if without_commas.isdigit() else answer


def compute_score(
    solution_str: str, ground_truth: Any, strict_box_verify: bool = False, pause_tokens_index: Any = None
) -> dict[str, Any]:
    """`strict_box_verify` takes only a boxed answer, and compares it as it is."""
    stated = [] if strict_box_verify else re.findall(r"(?i)answer\s*:\s*([^\n]+)", solution_str)
    if stated:
        prediction = normalize_final_answer(stated[-1])
        correct = prediction == normalize_final_answer(str(ground_truth))
    else:
        prediction = boxed_answer(solution_str) or "[INVALID]"
        correct = prediction == str(ground_truth)
    return {"score": 1.0 if correct else -1.0, "acc": correct, "pred": prediction}
