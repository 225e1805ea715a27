"""Checking the tests of code rows, and the sandbox that will run them, before any model loads."""

import logging
from collections.abc import Iterator, Sequence

from verl_like.config.reward import RewardConfig
from verl_like.config.reward_services import SandboxConfig
from verl_like.data.prompts import Prompt, Prompts
from verl_like.rewards.sandbox.choice import check_sandbox, sandbox_of
from verl_like.rewards.scorers import code, scorer_for
from verl_like.rewards.scorers.code_tests import tests_of

log = logging.getLogger(__name__)
FOR_ALL_ROWS = f"pkg://{code.__name__}"
CHECK_SECONDS = 60.0


def check_code_rows(config: RewardConfig, row_sets: Sequence[Prompts]) -> None:
    has_code = False
    for prompt in _code_rows(config, row_sets):
        has_code = True
        try:
            tests_of(prompt.ground_truth, config.sandbox_fusion.max_tests)
        except ValueError as error:
            raise prompt.record.error(f"the ground truth holds no tests for code: {error}.") from None
    if has_code:
        check_sandbox(sandbox_of(config.sandbox_fusion, min(config.patience, CHECK_SECONDS)))
    elif config.sandbox_fusion != SandboxConfig():
        log.info("No effect: reward.sandbox_fusion, unless your own code calls the built-in scorer of code.")


def _code_rows(config: RewardConfig, row_sets: Sequence[Prompts]) -> Iterator[Prompt]:
    """Those that are known to reach the built-in scorer."""
    scores_all = config.custom_reward_function.path == FOR_ALL_ROWS
    if config.has_users_code and not scores_all:
        return
    for prompts in row_sets:
        sources = {source for source, _ in prompts.examples if scores_all or scorer_for(source) is code.compute_score}
        for index in range(len(prompts)) if sources else ():
            prompt = prompts[index]
            if prompt.data_source in sources:
                yield prompt
