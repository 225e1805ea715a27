"""Estimate pass@k of a checkpoint or a Hugging Face folder on data.val_files, or from a dump. No optimizer is built.

A checkpoint of main_ppo brings the settings of its run; KEY=VALUE changes them.
"""

import argparse
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from verl_like.api.arguments import Arguments
from verl_like.api.evaluation import evaluated
from verl_like.api.pass_rates import pass_at
from verl_like.commands.cli import parse_settings, run_command
from verl_like.config.verl_keys import PPO
from verl_like.results.dump_reader import read_dump

__all__ = ["main", "pass_at", "read_dump"]


def main(arguments: list[str], pool: Any = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m trainer.evaluate", description=__doc__)
    parser.add_argument("model", help="a global_step_N folder, a Hugging Face folder or hub id, or a dump's .jsonl")
    parser.add_argument("--samples", type=int, default=8, help="responses per prompt (default: 8)")
    parser.add_argument("--solved-from", type=float, default=1.0, help="the least `acc`, or else score (default: 1)")
    options, overrides = parser.parse_known_args(arguments)
    given = Arguments(PPO)
    given.settings = parse_settings(overrides)

    def pool_source() -> AbstractContextManager[Any]:
        from verl_like.trainer.pool_sources import BorrowedPool, OwnPool

        return nullcontext(BorrowedPool(pool) if pool else OwnPool())

    print(evaluated(options.model, given, options.samples, options.solved_from, pool_source, may_exit=True))
    return 0


if __name__ == "__main__":
    run_command(main)
