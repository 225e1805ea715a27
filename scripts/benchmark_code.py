"""How long the local sandbox takes to score short solutions, through the scoring processes that a run uses.

    python scripts/benchmark_code.py [--solutions 1000] [--tests 3] [--workers 2]

The solutions read standard input, define a function or meet assertions, in turn. Half of each kind are wrong.
"""

import argparse
import contextlib
import resource
import time
from typing import Any

from verl_like.config.load import load_part
from verl_like.rewards.outcome import Attempt
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.sandbox.descendants import descendants


def attempt(number: int, tests: int) -> Attempt:
    """An even number gives a right solution."""
    addend = number + number % 2
    inputs = [str(value) for value in range(tests)]
    outputs = [str(value + number) for value in range(tests)]
    truth: dict[str, Any] = {"inputs": inputs, "outputs": outputs}
    code = f"def add(value): return value + {addend}"
    if number % 3 == 0:
        code = f"print(int(input()) + {addend})"
    elif number % 3 == 1:
        truth["fn_name"] = "add"
    else:
        truth = {"assert_case": [f"assert add({value}) == {value + number}" for value in range(tests)]}
    return Attempt(f"solution {number}", "taco", f"```python\n{code}\n```", truth, {})


def cpu_seconds() -> float:
    """Of this process and of all below it."""
    own = resource.getrusage(resource.RUSAGE_SELF)
    return own.ru_utime + own.ru_stime + sum(process.cpu_seconds for process in descendants())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--solutions", type=int, default=1000)
    parser.add_argument("--tests", type=int, default=3, help="of each solution")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    config = load_part({"reward.num_workers": options.workers, "reward.sandbox_fusion.max_tests": None}).reward
    attempts = [attempt(number, options.tests) for number in range(options.solutions)]

    started = time.monotonic()
    cpu_before = cpu_seconds()
    with contextlib.closing(RewardPool(config)) as pool:
        futures = [pool.submit(each) for each in attempts]
        scores = [future.result().score for future in futures]
        seconds = time.monotonic() - started
        cpu = cpu_seconds() - cpu_before
    mistakes = sum(score != 1 - number % 2 for number, score in enumerate(scores))
    print(f"{len(scores)} solutions x {options.tests} tests: {seconds:.1f} s, {cpu:.1f} CPU s, {mistakes} wrong scores")


if __name__ == "__main__":
    main()
