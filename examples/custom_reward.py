"""A reward of your own: `reward.custom_reward_function.path=examples/custom_reward.py`.

Every number in the result is logged. `algorithm.adv_estimator=gdpo` with `algorithm.gdpo_reward_keys=[acc,format]`
normalises the two parts separately.
"""

from typing import Any

from verl_like.rewards.scorers import gsm8k


def compute_score(solution_str: str, ground_truth: str, format_weight: float = 0.1) -> dict[str, Any]:
    """`format_weight` is set by `reward.custom_reward_function.reward_kwargs.format_weight`."""
    prediction = gsm8k.extract_solution(solution_str)
    correct = gsm8k.compute_score(solution_str, ground_truth)
    formatted = prediction is not None
    score = (1 - format_weight) * correct + format_weight * formatted
    return {"score": score, "acc": correct, "format": formatted, "pred": str(prediction)}
