"""Score a dump again in this one process, without Ray or weights. `breakpoint()` works in the reward function.

usage: python -m trainer.rescore DUMP.jsonl [KEY=VALUE ...]

The keys are those of training; only the reward's have an effect. There is no time limit.
"""

from pathlib import Path
from statistics import fmean

from verl_like.commands.cli import parse_settings, run_command
from verl_like.config.load import load_part
from verl_like.errors import InputError
from verl_like.results.dump_reader import read_dump
from verl_like.rewards.function import RewardFunction
from verl_like.rewards.outcome import Attempt, with_overlong_penalty


def main(arguments: list[str]) -> int:
    """Prints each score that differs from the dump's. The exit status is 1 if the function failed on any row."""
    has_dump = bool(arguments) and not arguments[0].startswith("-")
    config = load_part(parse_settings(arguments[1:] if has_dump else ["--help"], __doc__)).reward
    function, path = RewardFunction(config.model_copy(update={"timeout": 1e9})), Path(arguments[0]).expanduser()
    attempts, before = [], []
    for row in read_dump(path):
        place = row["place"]
        source, extra_info = row.get("data_source", "default"), row.get("extra_info") or {}
        if function.style == "trl" and "row" not in row:
            raise InputError(f"{path}, {place}: only the dump of a run with a TRL-style function has the columns.")
        attempts.append(Attempt(place, source, row["output"], row.get("gts"), extra_info, row.get("row", {})))
        before.append(row.get("score"))
    outcomes = [
        with_overlong_penalty(outcome, attempt.extra_info.get("response_length", 0), config.reward_kwargs)
        for attempt, outcome in zip(attempts, function(attempts), strict=True)
    ]
    for attempt, old, outcome in zip(attempts, before, outcomes, strict=True):
        if outcome.failure or outcome.score != old:
            print(f"{attempt.origin}: was {old}, " + (outcome.detail if outcome.failure else f"is {outcome.score}"))
    scores = [outcome.score for outcome in outcomes if outcome.score is not None]
    changed = sum(outcome.score != old for outcome, old in zip(outcomes, before, strict=True))
    mean = f"{fmean(scores):.6g}" if scores else "none"
    print(f"{len(outcomes)} responses, {changed} changed, {len(outcomes) - len(scores)} failed; mean score {mean}")
    return int(len(scores) < len(outcomes))


if __name__ == "__main__":
    run_command(main)
