"""Score a dump again in this one process, without Ray or weights. `breakpoint()` works in the reward function.

usage: python -m trainer.rescore DUMP.jsonl [KEY=VALUE ...]

The keys are those of training; only the reward's have an effect. There is no time limit.
"""

from pathlib import Path
from statistics import fmean
from typing import Any

from verl_like.commands.cli import parse_settings, run_command
from verl_like.config.load import load_part
from verl_like.errors import InputError
from verl_like.results.dump_reader import read_dump
from verl_like.rewards.function import RewardFunction
from verl_like.rewards.outcome import Attempt, with_overlong_penalty
from verl_like.rewards.resources import resources_of
from verl_like.rewards.router import Router

NO_TIME_LIMIT = 1e9


def main(arguments: list[str]) -> int:
    """Prints each score that differs from the dump's. The exit status is 1 if the function failed on any row."""
    if not arguments or arguments[0].startswith("-"):
        print(__doc__)
        return 0
    path = Path(arguments[0]).expanduser()
    settings = load_part(parse_settings(arguments[1:], __doc__))
    config = settings.reward
    router = Router.to_server(config) if config.judge.url else None
    resources = resources_of(settings, settings.actor_rollout_ref.model.path, router.access if router else None)
    function = RewardFunction(config.model_copy(update={"timeout": NO_TIME_LIMIT}), resources=resources)
    if router:
        router.needs_key = not function.needs.takes_address
    rows = read_dump(path)
    for row in rows:
        if function.style == "trl" and "row" not in row:
            raise InputError(
                f"{path}, {row['place']}: only the dump of a run with a TRL-style function has the columns."
            )
    attempts = [_attempt(row) for row in rows]

    scores = []
    changed = 0
    for row, attempt, outcome in zip(rows, attempts, function(attempts), strict=True):
        if not config.reward_manager.is_users:
            outcome = with_overlong_penalty(outcome, attempt.extra_info.get("response_length", 0), config.reward_kwargs)
        old_score = row.get("score")
        if outcome.failure:
            print(f"{attempt.origin}: was {old_score}, {outcome.detail}")
        elif outcome.score != old_score:
            print(f"{attempt.origin}: was {old_score}, is {outcome.score}")
        if outcome.score != old_score:
            changed += 1
        if outcome.score is not None:
            scores.append(outcome.score)
    if router:
        router.warn_of_failures()
    failed = len(rows) - len(scores)
    mean = f"{fmean(scores):.6g}" if scores else "none"
    print(f"{len(rows)} responses, {changed} changed, {failed} failed; mean score {mean}")
    return 1 if failed else 0


def _attempt(row: dict[str, Any]) -> Attempt:
    return Attempt(
        origin=row["place"],
        data_source=row.get("data_source", "default"),
        solution_str=row["output"],
        ground_truth=row.get("gts"),
        extra_info=row.get("extra_info") or {},
        row={"prompt_str": row.get("input", "")} | row.get("row", {}),
    )


if __name__ == "__main__":
    run_command(main)
