"""Search-R1's questions (Jin et al., 2025): the last `<answer>` block equals one of the targets."""

import re
import string
from typing import Any

MOST_TAGS = 10


def normalize_answer(answer: str) -> str:
    words = answer.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return " ".join(word for word in words if word not in ("a", "an", "the"))


def compute_score(solution_str: str, ground_truth: Any) -> float:
    """A right answer among many guesses counts a quarter."""
    targets = ground_truth["target"] if isinstance(ground_truth, dict) else ground_truth
    if isinstance(targets, str):
        targets = [targets]
    answers = re.findall(r"<answer>(.*?)</answer>", solution_str, re.DOTALL)
    if not answers or normalize_answer(answers[-1]) not in map(normalize_answer, targets):
        return 0.0
    tags = max(solution_str.count("<answer>"), solution_str.count("</answer>"))
    return 0.25 if tags > MOST_TAGS else 1.0
