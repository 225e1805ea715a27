"""The share of a row's tests that the code in a response passes."""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from verl_like.config.reward import RewardConfig
from verl_like.config.reward_services import SandboxConfig
from verl_like.rewards.background import in_background
from verl_like.rewards.sandbox.choice import sandbox_of
from verl_like.rewards.scorers.code_tests import tests_of

FENCE = "```"


class Grader:
    def __init__(self, config: SandboxConfig, patience: float) -> None:
        self._config = config
        self._sandbox = sandbox_of(config, patience)

    async def score(self, response: str, ground_truth: Any) -> float:
        """The expected outputs stay in this process."""
        tests = tests_of(ground_truth, self._config.max_tests)
        solution = code_in(response)
        if solution is None:
            return 0.0
        results = await self._sandbox.run([test.program(solution) for test in tests])
        passed = [test.passes(result) for test, result in zip(tests, results, strict=True)]
        return float(all(passed)) if self._config.all_or_nothing else sum(passed) / len(passed)


@dataclass
class _Graders:
    """Of this process. The settings are the run's, so that they also hold when a user's function calls this scorer."""

    config: RewardConfig
    by_settings: dict[str, Grader]


_graders = _Graders(RewardConfig(), {})


def use_settings(config: RewardConfig) -> None:
    """Internal."""
    _graders.config = config


def compute_score(
    solution_str: str, ground_truth: Any, sandbox_fusion_url: str = "", memory_limit_mb: int = 0
) -> float:
    """The last two arguments replace the run's settings. With a default of None, a row's columns would fill them."""
    return _start_scoring(solution_str, ground_truth, sandbox_fusion_url, memory_limit_mb).result()


async def compute_score_async(solution_str: str, ground_truth: Any) -> float:
    """For an `async` function, whose other calls go on meanwhile."""
    return await asyncio.wrap_future(_start_scoring(solution_str, ground_truth))


def _start_scoring(
    solution_str: str, ground_truth: Any, sandbox_fusion_url: str = "", memory_limit_mb: int = 0
) -> Future[float]:
    settings = _graders.config.sandbox_fusion
    changes = {
        "url": sandbox_fusion_url or settings.url,
        "memory_limit_mb": memory_limit_mb or settings.memory_limit_mb,
    }
    settings = settings.model_copy(update=changes)
    name = settings.model_dump_json()
    if name not in _graders.by_settings:
        _graders.by_settings[name] = Grader(settings, _graders.config.patience)
    return in_background(_graders.by_settings[name].score(solution_str, ground_truth))


def code_in(response: str) -> str | None:
    """The last Python block, or else the first block. A block that is never closed runs to the end."""
    _, fence, rest = response.rpartition(FENCE + "python")
    if not fence:
        _, fence, rest = response.partition(FENCE)
    if not fence:
        return None
    block = rest.partition(FENCE)[0]
    language, _, code = block.partition("\n")
    return code if language.strip().isalnum() or not language.strip() else block.lstrip()
