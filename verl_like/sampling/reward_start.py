"""Starting the reward function's processes, once it is known that every row can be scored."""

import logging
from collections.abc import Sequence

from verl_like.config import Config
from verl_like.config.checks import declared_environment
from verl_like.config.reward_notes import notes_on_keys
from verl_like.data.prompts import Prompts
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.rewards.pool import RewardPool
from verl_like.rewards.resources import resources_of
from verl_like.rewards.router import Router
from verl_like.rewards.scorers import SCORERS, math_verify, scorer_for
from verl_like.sampling.reward_check import check_reward
from verl_like.sampling.reward_code_check import check_code_rows

log = logging.getLogger(__name__)


def start_reward_function(
    config: Config, tokenizer: Tokenizer, train: Prompts | None, val: Prompts | None, router: Router | None = None
) -> RewardPool | None:
    """None if a classifier scores everything. Beside one, the function scores only validation."""
    for note in notes_on_keys(config.reward, has_judge=router is not None):
        log.info(note)
    has_classifier = config.reward.reward_model.enable and router is None
    scored = [val] if has_classifier or not scores_training(config, train) else [train, val]
    row_sets = [prompts for prompts in scored if prompts]
    if not _uses_a_function(config, row_sets):
        return None
    check_code_rows(config.reward, row_sets)
    if config.reward.reward_manager.is_users and config.reward.reward_kwargs.overlong_buffer_cfg.enable:
        log.warning("The overlong penalty is left to your reward manager class, as in verl.")
    resources = resources_of(config, tokenizer.backend.name_or_path, router.access if router else None)
    pool = RewardPool(config.reward, declared_environment(config), resources)
    try:
        check_reward(config, tokenizer, pool, row_sets)
    except BaseException:
        pool.close()
        raise
    if router:
        router.needs_key = not pool.needs.takes_address
    return pool


def scores_training(config: Config, train: Prompts | None) -> bool:
    """A run that only distils needs no reward. It still reports one that is at hand."""
    reward = config.reward
    if config.learns_from_rewards or reward.has_users_code or reward.reward_model.enable:
        return True
    return train is None or _why_no_scorer(train) is None


def _uses_a_function(config: Config, row_sets: Sequence[Prompts]) -> bool:
    """Without any other source of scores, every row must have a built-in scorer."""
    if config.reward.has_users_code:
        return True
    if not row_sets:
        return False
    problem = next(filter(None, map(_why_no_scorer, row_sets)), None)
    if config.reward.reward_model.enable:
        return problem is None
    if problem and not config.rollout.agent.has_own_loops:  # such a loop may score its own episodes
        raise problem
    return True


def _why_no_scorer(prompts: Prompts) -> InputError | None:
    for (source, has_answer), record in prompts.examples.items():
        scorer = scorer_for(source)
        if scorer is None:
            return record.error(
                f"there is no built-in scorer for the data source {source!r}. Set reward.custom_reward_function.path, "
                f"or use one of {', '.join(SCORERS)}."
            )
        if scorer is math_verify.compute_score and not math_verify.is_installed():
            return record.error(f"the data source {source!r} needs the `math-verify` extra.")
        if not has_answer:
            return record.error("there is no ground truth (reward_model.ground_truth, or the column data.answer_key).")
    return None
